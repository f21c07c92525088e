"""The sidecar manifest shows the pool of a job that knows nothing of gpumemd."""

from dataclasses import replace

import pytest
from containers import scrape_when
from deploy_tools import DEPLOY, attempt, load
from pods import TRAINER, Pod

from gpumemd.units import GIB

pytestmark = pytest.mark.timeout(300)  # Whichever test comes first builds the image.

OWNER = {"namespace": "research", "pod": "trainer"}


@pytest.fixture
def pod(scratch, cleanup):
    return Pod(load(DEPLOY / "kubernetes" / "sidecar.yaml"), scratch, cleanup)


@pytest.fixture
def start_trainer(pod, python_image, gpu, job):
    """Returns its PID in the pod."""

    def start():
        container = pod.container("trainer", python_image)
        plain = replace(container, env=python_image.env).executing("python3", "-c", "import gpumemd")
        assert "ModuleNotFoundError" in attempt(*plain.command()).stderr
        code = TRAINER.format(uuid=gpu.uuid.removeprefix("GPU-"))
        return int(job(code, prefix=container.command(), python="python3").output)

    return start


def test_without_access_to_the_gpu_it_shows_the_pool(pod, image, gpu, start_trainer):
    pod.start_daemon(image)
    pid = start_trainer()
    scrape = scrape_when(lambda scrape: scrape.series("pool_used_bytes") and scrape.value("store_up"))
    assert scrape.value("pool_used_bytes", client="trainer", pool="pytorch", pid=pid) == 4 * GIB
    assert scrape.value("workload_pool_reserved_bytes", uuid=gpu.uuid, **OWNER) == 6 * GIB
    assert scrape.value("nvml_up") == 0
    assert scrape.value("oom_events_total") == 0
    assert pod.probe("liveness") == 200


def test_with_access_it_joins_the_pool_with_the_drivers_figure(pod, image, node, gpu, start_trainer):
    pod.start_daemon(image, node)
    pid = start_trainer()
    gpu.hold(pid, 7 * GIB)
    scrape = scrape_when(lambda scrape: scrape.series("process_gpu_memory_outside_pools_bytes"))
    assert scrape.value("process_gpu_memory_outside_pools_bytes", pid=pid) == 1 * GIB
    assert scrape.value("workload_gpu_memory_bytes", gpu=0, **OWNER) == 7 * GIB
