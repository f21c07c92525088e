import subprocess
import sys

import pytest

from harness import TOKEN, wait_for


@pytest.mark.timeout(300)
def test_the_api_keeps_to_its_openapi_document(serve, scratch):
    daemon = serve("--demo")
    wait_for(lambda: daemon.get("/v1/exited"), 60)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{daemon.url}/openapi.json",
        "--checks",
        checks,
    ]
    options = ["--header", f"Authorization: Bearer {TOKEN}", "--max-examples", "20", "--seed", "0"]
    options += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    result = subprocess.run([*command, *options], capture_output=True, text=True, cwd=scratch)
    assert result.returncode == 0, result.stdout + result.stderr
    operations = sum(map(len, daemon.get("/openapi.json")["paths"].values()))
    assert f"Tested: {operations}" in result.stdout
    assert daemon.scrape().value("nvml_up") == 1
