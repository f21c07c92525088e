"""The Dockerfile's image, with its own defaults."""

from dataclasses import replace

import pytest
import trustme
from containers import Mount, lose_access, scrape_when, volume
from deploy_tools import attempt, running, status

from gpumemd.units import GIB
from harness import wait_for

pytestmark = pytest.mark.timeout(300)  # Whichever test comes first builds the image.


def is_healthy(container):
    return attempt(*container.executing(*container.health_check).command()).returncode == 0


@pytest.fixture
def writable(image, scratch):
    """The image with the directories that it writes to on volumes."""
    targets = ("/run/gpumemd", "/var/lib/gpumemd")
    return replace(image, mounts=[volume(image, target, scratch) for target in targets])


def test_it_is_not_root_and_claims_no_gpu(image):
    assert image.uid != 0
    assert "NVIDIA_VISIBLE_DEVICES" not in image.env


def test_it_serves_metrics_and_the_page(writable, node, gpu):
    pid = node.start_process("python3", "train.py")
    gpu.hold(pid, 3 * GIB)
    with running(*writable.with_driver(node).command()):
        scrape = scrape_when(lambda scrape: scrape.value("store_up") and scrape.series("process_info"))
        assert scrape.value("process_gpu_memory_bytes", pid=pid) == 3 * GIB
        assert status("http://127.0.0.1:9478/") == 200


def test_the_health_check_follows_the_daemon_to_another_port_and_fails_with_it(writable, node, gpu):
    container = replace(writable, env=writable.env | {"GPUMEMD_LISTEN": ":9500"}).with_driver(node)
    assert not is_healthy(container)
    with running(*container.command()):
        wait_for(lambda: status("http://127.0.0.1:9500/readyz") == 200)
        assert is_healthy(container)
        lose_access(node)
        wait_for(lambda: not is_healthy(container), seconds=60)


def test_the_health_check_speaks_tls(writable, scratch):
    pair = trustme.CA().issue_cert("node.example.com").private_key_and_cert_chain_pem
    (scratch / "tls").mkdir(0o755)
    pair.write_to_path(scratch / "tls" / "pair.pem")
    container = replace(
        writable,
        env=writable.env | {"GPUMEMD_TLS_CERT": "/tls/pair.pem", "GPUMEMD_TLS_KEY": "/tls/pair.pem"},
        mounts=[*writable.mounts, Mount(scratch / "tls", "/tls")],
    )
    with running(*container.command()):
        wait_for(lambda: status("https://127.0.0.1:9478/healthz") == 200)
        assert is_healthy(container)
