"""Turns a pod's specification into containers, as the kubelet would."""

import base64
from dataclasses import replace

from containers import Mount, make_directory, pid_namespace
from deploy_tools import run, running, status

# As much of PyTorch as the agent reads. Looking for a GPU library starts the injected agent.
TRAINER = """
    import contextlib, os, sys
    from types import SimpleNamespace

    sizes = {{"reserved_bytes": 6 << 30, "allocated_bytes": 4 << 30}}
    stats = {{name: {{"all": {{"current": size, "peak": size}}}} for name, size in sizes.items()}}
    sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(
        is_initialized=lambda: True,
        get_allocator_backend=lambda: "native",
        device_count=lambda: 1,
        get_device_properties=lambda device: SimpleNamespace(uuid={uuid!r}),
        memory_stats_as_nested_dict=lambda device: stats,
    ))
    with contextlib.suppress(ImportError):
        import pycuda
    print(os.getpid())
"""


class Pod:
    """`host` is the directory that stands for the node's root."""

    def __init__(self, manifest, host, cleanup, secret=None):
        self._metadata = {"namespace": "research", "spec.nodeName": "node7"} | manifest["metadata"]
        self._spec, self._host, self._cleanup, self._secret = manifest["spec"], host, cleanup, secret
        self._specs = {
            each["name"]: each for each in (*self._spec["initContainers"], *self._spec["containers"])
        }
        self._volumes = {each["name"]: self._make_volume(each) for each in self._spec["volumes"]}
        self._shared = self._spec.get("shareProcessNamespace") and cleanup.enter_context(pid_namespace())

    def _make_volume(self, volume):
        if host_path := volume.get("hostPath"):
            path = self._host / host_path["path"].lstrip("/")
            return make_directory(path, 0o755) if host_path["type"] == "DirectoryOrCreate" else path
        directory = make_directory(self._host / "volumes" / volume["name"], 0o777)
        if secret := volume.get("secret"):
            assert secret["secretName"] == self._secret["metadata"]["name"]
            for key, value in self._secret["data"].items():
                (directory / key).write_bytes(base64.b64decode(value))
                (directory / key).chmod(secret["defaultMode"])
                run("chgrp", self._spec["securityContext"].get("fsGroup", 0), directory / key)
        return directory

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        return self._metadata[variable["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata.")]

    def container(self, name, image):
        spec = self._specs[name]
        security = self._spec["securityContext"] | spec["securityContext"]
        uid = security.get("runAsUser", image.uid)
        assert uid or not security.get("runAsNonRoot")
        is_apart = not (self._shared or self._spec.get("hostPID"))
        return replace(
            image,
            entrypoint=spec.get("command", image.entrypoint),
            args=spec.get("args", [] if "command" in spec else image.args),
            env=image.env | {each["name"]: self._value(each) for each in spec.get("env", ())},
            uid=uid,
            gid=security.get("runAsGroup", image.gid),
            mounts=[
                Mount(self._volumes[each["name"]], each["mountPath"], each.get("readOnly", False))
                for each in spec["volumeMounts"]
            ],
            pid_namespace_of=self._cleanup.enter_context(pid_namespace()) if is_apart else self._shared,
        )

    def start_daemon(self, image, node=None):
        """Runs the init containers, then starts the one named gpumemd, with the simulated node if given."""
        for spec in self._spec["initContainers"]:
            if spec.get("restartPolicy") != "Always":
                run(*self.container(spec["name"], image).command())
        daemon = self.container("gpumemd", image)
        self._cleanup.enter_context(running(*(daemon.with_driver(node) if node else daemon).command()))

    def probe(self, kind):
        """The status that the daemon gives to its startup, readiness or liveness probe."""
        spec = self._specs["gpumemd"]
        request = spec[f"{kind}Probe"]["httpGet"]
        ports = {each["name"]: each["containerPort"] for each in spec["ports"]}
        # Not 127.0.0.1, because the kubelet comes by the pod's address.
        return status(f"http://127.0.0.2:{ports[request['port']]}{request['path']}")
