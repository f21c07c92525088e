"""`gpumemd serve`: the daemon."""

import contextlib
import gc
import logging
import os
import resource
import socket as sockets
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpumemd.cli.options import ADDRESS, DEFAULT_PORT, PATH, TEXT, TOKEN_FILE, duration, option

log = logging.getLogger(__name__)

_OPEN_FILES = 16384  # Each client on the socket takes two, and together they may take half.


def _default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/gpumemd")
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home, "gpumemd", sockets.gethostname())  # Nodes often share a home directory.


@click.command()
@option(
    "--listen",
    "Address for HTTP. :PORT means every address.",
    type=ADDRESS,
    default=f"127.0.0.1:{DEFAULT_PORT}",
)
@option("--socket", "Unix socket for clients. Default: in /run/gpumemd, else in /tmp/gpumemd-UID.", type=PATH)
@option(
    "--state-dir",
    "Where records are kept. Default: /var/lib/gpumemd for root, else in ~/.local/state.",
    type=PATH,
)
@option("--interval", "Time between full samples.", type=duration("10ms", "1m"), default="1s")
@option(
    "--watch-interval",
    "Time between looks at used memory. 0 is off.",
    type=duration("1ms", "1m", may_be_off=True),
    default="20ms",
)
@option("--peak-window", "How far back a peak reaches.", type=duration("100ms", "24h"), default="2m")
@option(
    "--max-pids",
    "Most processes with per-PID series; the largest are kept. 0 means none.",
    type=click.IntRange(0),
    default=1000,
)
@option("--pss", "Also read PSS and USS. This briefly stalls each process every 15 s.", is_flag=True)
@option(
    "--enable-accounting", "Switch on the GPUs' accounting mode, for exact peaks. Needs root.", is_flag=True
)
@option("--token-file", "File with the bearer token for writes over HTTP.", type=TOKEN_FILE)
@option("--token-for-reads", "Demand the token for reads too.", is_flag=True)
@option(
    "--allow-host",
    "A further name in the Host header on loopback, as a proxy's. May be repeated.",
    type=TEXT,
    multiple=True,
)
@option("--tls-cert", "Serve HTTPS with this PEM certificate.", type=PATH)
@option("--tls-key", "The certificate's PEM key.", type=PATH)
@option(
    "--container-log-dir",
    "The kubelet's log links, which name pods.",
    type=PATH,
    default="/var/log/containers",
)
@option("--cgroup-root", "Where the host's cgroups are mounted.", type=PATH, default="/sys/fs/cgroup")
@option(
    "--job-mapping-dir",
    "Files named after GPUs, with the Slurm jobs that have them, as for dcgm-exporter.",
    type=PATH,
)
@option(
    "--idle-after",
    "After how long with no kernel a process's memory counts as idle.",
    type=duration("1s", "30d"),
    default="15m",
)
@option("--node-name", "What the views call this node. Default: its host name.", type=TEXT)
@option("--pod-name", "As a sidecar: the pod to which every process belongs.", type=TEXT)
@option("--pod-namespace", "As a sidecar: that pod's namespace.", type=TEXT)
@option("--demo", "Play a simulated node. No GPU is needed.", is_flag=True)
@option("--simulator", "Read the simulated node in this directory.", type=PATH, hidden=True)
def serve(**flags: Any) -> None:
    """Serve GPU memory as Prometheus metrics, JSON and a page."""
    if flags["token_for_reads"] and not flags["token_file"]:
        raise click.UsageError("--token-for-reads needs --token-file")
    if bool(flags["tls_cert"]) != bool(flags["tls_key"]):
        raise click.UsageError("--tls-cert and --tls-key go together")

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))

    import uvloop

    with contextlib.ExitStack() as stack:
        if flags["demo"]:  # Made-up incidents stay out of the real record.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpumemd-demo-")))
            flags |= {"simulator": scratch, "container_log_dir": scratch / "containers"}
            flags["state_dir"] = flags["state_dir"] or scratch / "state"
        uvloop.run(_serve(flags))


async def _serve(flags: dict[str, Any]) -> None:
    # Imported here, so that `gpumemd --help` and a bad flag need not wait for them.
    from gpumemd.cli.demo import Demo
    from gpumemd.daemon import listener
    from gpumemd.daemon.admission import MOST_CLIENTS
    from gpumemd.daemon.daemon import Daemon
    from gpumemd.daemon.settings import Settings
    from gpumemd.heap import release_free_memory
    from gpumemd.sampling.host.owners import Owners
    from gpumemd.sampling.host.pods import PodContainer
    from gpumemd.sampling.host.table import ProcessTable
    from gpumemd.simulator import SIMULATOR_VARIABLE
    from gpumemd.simulator.node import SimulatedNode
    from gpumemd.simulator.procfs import procfs_of
    from gpumemd.web import server
    from gpumemd.web.front import create_front
    from gpumemd.web.guard import Access

    simulator = str(flags["simulator"] or "")
    settings = Settings(
        node_name=flags["node_name"] or sockets.gethostname(),
        state_dir=flags["state_dir"] or _default_state_dir(),
        interval=flags["interval"],
        watch_interval=flags["watch_interval"],
        peak_window=flags["peak_window"],
        idle_after=flags["idle_after"],
        enable_accounting=flags["enable_accounting"],
        job_mapping_dir=flags["job_mapping_dir"] and str(flags["job_mapping_dir"]),
        most_clients=min(MOST_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4),
        simulated=bool(simulator),
        sampler_environment={SIMULATOR_VARIABLE: simulator},
    )
    owners = Owners(str(flags["container_log_dir"]), PodContainer(flags["pod_name"], flags["pod_namespace"]))
    daemon = Daemon(
        settings, ProcessTable(procfs_of(simulator), owners, str(flags["cgroup_root"]), flags["pss"])
    )
    access = Access(flags["token_file"], flags["token_for_reads"], flags["allow_host"])
    http = server.Server(create_front(daemon, access, flags["max_pids"]), flags["tls_cert"], flags["tls_key"])
    http.stop_on_signals()
    http_listener = server.listen(*flags["listen"])
    client_listener = listener.listen(flags["socket"] and str(flags["socket"]))
    demo = (
        daemon.watchdog.keep_running(
            "the demo", partial(Demo(SimulatedNode(flags["simulator"])).play, daemon.put_client)
        )
        if flags["demo"]
        else None
    )

    host, port = http_listener.getsockname()[:2]
    url = f"{'https' if flags['tls_cert'] else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("serving %s at %s", "a simulated node" if simulator else "this node", url)
    if client_listener:
        log.info("clients report at %s", client_listener.getsockname())
    gc.freeze()  # What the imports left never dies, so collections need not walk it.
    release_free_memory()
    async with daemon.running(client_listener):
        await http.serve([http_listener])
    if demo:
        demo.cancel()
