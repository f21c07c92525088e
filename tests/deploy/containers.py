"""Builds the image, and runs it as a runtime would: with a manifest's user, mounts and arguments."""

import contextlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pynvml
from deploy_tools import DAEMON_ADDRESS, ROOT, get, run, running

from gpumemd.simulator import SIMULATOR_VARIABLE
from harness import Scrape, wait_for

_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Container:
    """It has a read-only root and no capability. An image is the container that it gives by default."""

    root: Path
    entrypoint: list[str]
    args: list[str]
    env: dict[str, str]
    uid: int
    gid: int
    health_check: list[str]
    mounts: list[Mount] = field(default_factory=list)
    pid_namespace_of: int | None = None  # None is the host's.

    def command(self):
        command = ["bwrap", "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev", "--clearenv"]
        for source, target, read_only in self.mounts:
            point = self.root / target.lstrip("/")
            if not point.exists():
                point.mkdir(parents=True)
            command += ["--ro-bind" if read_only else "--bind", source, target]
        for name, value in self.env.items():
            command += ["--setenv", name, value]
        if self.pid_namespace_of:
            # Its mount namespace too, because bwrap needs the /proc that goes with its PIDs.
            command = ["nsenter", f"--target={self.pid_namespace_of}", "--pid", "--mount", *command]
        user = ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups"]
        powerless = ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        return [*command, "--chdir", "/", *user, *powerless, *self.entrypoint, *self.args]

    def executing(self, *argv):
        return replace(self, entrypoint=list(argv), args=[])

    def with_driver(self, node):
        """What the NVIDIA runtime does, with the simulator for NVML."""
        mounts = [*self.mounts, Mount(node.directory, "/simulator", read_only=True)]
        return replace(self, mounts=mounts, env=self.env | {SIMULATOR_VARIABLE: "/simulator"})


def build_images(directory):
    """The base image, which has Python but no gpumemd, and the Dockerfile's image on top of it."""

    def buildah(*arguments):
        storage = (f"--root={directory / 'root'}", f"--runroot={directory / 'run'}", "--storage-driver=vfs")
        return run("buildah", *storage, *arguments).strip()

    def unpack(name):
        config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        uid, gid = map(int, (config["User"] or "0:0").split(":"))
        return Container(
            root=Path(buildah("mount", buildah("from", "--pull-never", name))),
            entrypoint=config["Entrypoint"] or [],
            args=config["Cmd"] or [],
            env=dict(entry.split("=", 1) for entry in config["Env"]),
            uid=uid,
            gid=gid,
            health_check=config.get("Healthcheck", {}).get("Test", [])[1:],
        )

    draft = buildah("from", "scratch")
    buildah("add", draft, ROOT / ".tools" / "base-image.tar", "/")
    buildah("config", "--env=PATH=/usr/bin:/bin", draft)
    buildah("commit", "--rm", draft, "localhost/base")
    buildah(
        "build",
        "--isolation=chroot",
        "--format=docker",  # The OCI format has no health check.
        "--pull-never",
        "--build-arg=BASE_IMAGE=localhost/base",
        f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro",  # So that pip trusts whom this machine trusts.
        "--tag=localhost/gpumemd",
        ROOT,
    )
    return unpack("localhost/base"), unpack("localhost/gpumemd")


def make_directory(path, mode, uid=0, gid=0):
    if not path.exists():
        path.mkdir(parents=True)
        os.chown(path, uid, gid)
        path.chmod(mode)
    return path


def volume(image, target, directory):
    """Docker's named volume, which starts as a copy of the image's directory, with its owner."""
    source = directory / target.replace("/", "_")
    run("cp", "--archive", image.root / target.lstrip("/"), source)
    return Mount(source, target)


def lose_access(node):
    """What a systemd reload does to a container: every call into NVML fails with "unknown error"."""
    node.driver_fault = pynvml.NVML_ERROR_UNKNOWN
    for gpu in node.gpus:
        gpu.fail(pynvml.NVML_ERROR_UNKNOWN)


@contextlib.contextmanager
def pid_namespace():
    """Gives the PID of a process that holds a new PID namespace, as a pod's pause container does."""
    with running("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sleep", "infinity") as parent:
        (holder,) = wait_for(parent.children)
        wait_for(lambda: holder.name() == "sleep")  # By then /proc is mounted.
        yield holder.pid


def scrape_when(condition, **options):
    """The first scrape of the daemon at the shipped port that meets the condition."""

    def scrape():
        response = get(f"http://{DAEMON_ADDRESS}/metrics", **options)
        found = response and response.is_success and Scrape(response.text)
        return found and condition(found) and found

    return wait_for(scrape)
