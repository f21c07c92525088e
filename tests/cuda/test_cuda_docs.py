import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "cuda.md"


def examples():
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), 1):
        yield pytest.param(code, id=str(number), marks=[pytest.mark.gpu] if "gpumemd.cuda" in code else [])


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_prints_what_its_comments_say(code, request):
    if "gpumemd.cuda" in code:
        request.getfixturevalue("cuda")
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == promised
