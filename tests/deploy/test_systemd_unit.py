"""The unit is valid, and its command, environment and directories start the real daemon."""

import configparser
import shlex
from dataclasses import replace

import pytest
from containers import Mount, make_directory, scrape_when
from deploy_tools import DEPLOY, attempt, running

pytestmark = pytest.mark.timeout(300)  # Whichever test comes first builds the image.

UNIT = DEPLOY / "systemd" / "gpumemd.service"
SERVICE_USER = 990


def verify(unit, image):
    """The image has gpumemd where the unit expects it, which systemd checks."""
    installed = ("bwrap", "--dev-bind", "/", "/", "--ro-bind", image.root / "opt", "/opt")
    return attempt(*installed, "systemd-analyze", "verify", "--recursive-errors=no", unit)


def test_systemd_accepts_it(image):
    result = verify(UNIT, image)
    assert result.returncode == 0, result.stderr


def test_systemd_would_not_accept_a_misspelt_key(image, scratch):
    misspelt = scratch / UNIT.name
    misspelt.write_text(UNIT.read_text().replace("ProtectHome=", "ProtectHoem="))
    result = verify(misspelt, image)
    assert result.returncode != 0
    assert "ProtectHoem" in result.stderr


def test_another_users_job_finds_the_daemon_with_no_settings(image, node, gpu, scratch, cleanup, job):
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    service = unit["Service"]
    assert service["User"] != "root"

    def directory(kind, parent):
        mode = int(service[f"{kind}DirectoryMode"], 8)
        source = make_directory(scratch / kind, mode, SERVICE_USER, SERVICE_USER)
        return Mount(source, f"{parent}/{service[f'{kind}Directory']}")

    path = {"PATH": image.env["PATH"]}
    with_umask = ("sh", "-c", f'umask {service["UMask"]} && exec "$@"', "sh")
    daemon = replace(
        image.executing(*with_umask, *shlex.split(service["ExecStart"])),
        env=path | dict(entry.split("=", 1) for entry in shlex.split(service["Environment"])),
        uid=SERVICE_USER,
        gid=SERVICE_USER,
        mounts=[directory("Runtime", "/run"), directory("State", "/var/lib")],
    )
    cleanup.enter_context(running(*daemon.with_driver(node).command()))

    code = f"import gpumemd; gpumemd.register('job').add_pool('arena', lambda: (8, 5), gpu={gpu.uuid!r})"
    job(code, prefix=replace(daemon.executing(), env=path, uid=1234, gid=1234).command(), python="python3")
    scrape = scrape_when(lambda scrape: scrape.value("store_up") and scrape.series("pool_used_bytes", gpu=0))
    assert scrape.value("workload_pool_used_bytes", user=1234) == 5
