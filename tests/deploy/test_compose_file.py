"""Compose accepts the files, and their services start the real daemon and Prometheus."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import psutil
import pytest
from containers import Mount, make_directory, scrape_when, volume
from deploy_tools import compose_services, load, running, status
from prometheus_server import ADDRESS, api

from gpumemd.units import GIB
from harness import wait_for

pytestmark = pytest.mark.timeout(300)  # Whichever test comes first builds the image.


def container(service, image, host):
    def mount(spec):
        if spec["type"] == "volume":
            return volume(image, spec["target"], host)
        if spec.get("read_only"):
            return Mount(Path(spec["source"]), spec["target"], read_only=True)
        return Mount(make_directory(host / spec["source"].lstrip("/"), 0o755), spec["target"])

    temporary = [Mount(make_directory(host / "tmpfs", 0o1777), each) for each in service.get("tmpfs", ())]
    uid, gid = map(int, service["user"].split(":")) if "user" in service else (image.uid, image.gid)
    return replace(
        image,
        entrypoint=service["entrypoint"] or image.entrypoint,
        args=service["command"] or ([] if service["entrypoint"] else image.args),
        env=image.env | service.get("environment", {}),
        uid=uid,
        gid=gid,
        mounts=[*map(mount, service["volumes"]), *temporary],
    )


@pytest.fixture
def start(image, scratch, cleanup):
    def start(services, node=None):
        cleanup.enter_context(running(*container(services["socket-directory"], image, scratch).command()))
        wait_for(lambda: (scratch / "run/gpumemd").stat().st_mode & 0o020)
        daemon = container(services["gpumemd"], image, scratch)
        cleanup.enter_context(running(*(daemon.with_driver(node) if node else daemon).command()))

    return start


def listening():
    return {
        f"{each.laddr.ip}:{each.laddr.port}" for each in psutil.net_connections() if each.status == "LISTEN"
    }


def test_the_daemon_listens_on_loopback_and_on_the_hosts_socket(start, node, gpu, scratch):
    gpu.hold(node.start_process("python3"), GIB)
    start(compose_services("compose.yaml"), node)
    scrape = scrape_when(lambda scrape: scrape.value("store_up") and scrape.series("process_info"))
    assert scrape.value("workload_gpu_memory_bytes", user="root") == GIB
    assert listening() == {"127.0.0.1:9478"}
    assert (scratch / "run/gpumemd/gpumemd.sock").is_socket()


def test_the_demo_needs_no_gpu(start):
    services = compose_services("compose.yaml", "demo.yaml")
    assert "deploy" not in services["gpumemd"]
    start(services)
    assert scrape_when(lambda scrape: scrape.series("workload_gpu_memory_bytes")).value("simulated") == 1


def test_prometheus_finds_its_configuration_and_rules_in_its_mounts(network, scratch, cleanup):
    service = compose_services("compose.yaml")["prometheus"]
    sandbox = ["bwrap", "--proc", "/proc", "--dev", "/dev"]
    for system in filter(Path.exists, map(Path, ("/usr", "/lib", "/lib64"))):
        sandbox += ["--ro-bind", system, system]
    for spec in service["volumes"]:
        sandbox += ["--ro-bind", spec["source"]] if spec["type"] == "bind" else ["--tmpfs"]
        sandbox.append(spec["target"])
    cleanup.enter_context(running(*sandbox, "prometheus", *service["command"]))
    wait_for(lambda: status(f"http://{ADDRESS}/-/ready") == 200)
    assert {group["name"] for group in api("rules")["groups"]} == {"gpumemd-memory", "gpumemd-health"}
    assert listening() == {ADDRESS}


def test_grafana_is_pointed_at_prometheus_and_at_the_dashboards():
    grafana = compose_services("compose.yaml")["grafana"]
    mounted = {PurePosixPath(each["target"]): Path(each["source"]) for each in grafana["volumes"]}
    provisioning = PurePosixPath("/etc/grafana/provisioning")
    (datasource,) = load(mounted[provisioning / "datasources/gpumemd.yaml"])["datasources"]
    (provider,) = load(mounted[provisioning / "dashboards/gpumemd.yaml"])["providers"]
    home = PurePosixPath(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])

    assert datasource["url"] == f"http://{ADDRESS}"
    assert PurePosixPath(provider["options"]["path"]) == home.parent
    assert (mounted[home.parent] / home.name).is_file()
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
