"""The small node that `gpumemd serve --demo` plays."""

import asyncio
import itertools
import random
from collections.abc import Callable, Sequence

from gpumemd.reports import OomReport, PoolReport, Report
from gpumemd.simulator.node import SimulatedGpu, SimulatedNode
from gpumemd.units import GIB, MIB

_CONTEXT = 620 * MIB
_NOBODY = 65534


def _bytes(gib: float) -> int:
    return int(gib * GIB) // (2 * MIB) * (2 * MIB)


class Demo:
    """Two training ranks with spikes, a server, a leak, an idle holder, and a job that a neighbour ends."""

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._gpus = [node.add_gpu(unattributed=9 * MIB) for _ in range(4)]
        self._random = random.Random(0)

    async def play(self, put_client: Callable[[str, Report], None]) -> None:
        self._put_client = put_client
        first, second, third, fourth = self._gpus
        await asyncio.gather(
            self._train(first),
            self._train(second),
            self._serve(third),
            self._leak(third),
            self._sit_idle(fourth),
            self._crowd_out(fourth),
        )

    def _start(self, script: str, cgroup: str, rss_gib: float) -> int:
        return self._node.start_process("python3", script, uid=_NOBODY, cgroup=cgroup, rss=_bytes(rss_gib))

    def _report(
        self,
        name: str,
        pid: int,
        gpu: SimulatedGpu,
        reserved: float,
        used: float,
        *,
        busy: int = 0,
        nested: Sequence[PoolReport] = (),
        ooms: Sequence[OomReport] = (),
    ) -> None:
        """Show a PyTorch job with this many GiB to the driver and to the daemon."""
        gpu.hold(pid, _bytes(reserved) + _CONTEXT, busy)
        pool = PoolReport(
            name="pytorch", gpu=gpu.uuid, reserved_bytes=_bytes(reserved), used_bytes=_bytes(used)
        )
        report = Report(name=name, pid=pid, pools=[pool, *nested], counters={"pinned": GIB}, ooms=list(ooms))
        self._put_client(f"demo-{pid}", report)

    async def _train(self, gpu: SimulatedGpu) -> None:
        pid = self._start("train.py", self._node.start_pod("research", "llm-pretrain-0", "trainer"), 14)
        for step in itertools.count(1):
            self._report(
                "trainer", pid, gpu, 58, self._random.uniform(29, 44), busy=self._random.randint(88, 99)
            )
            await asyncio.sleep(1)
            if step % 7 == 0:  # A workspace outside the pool, gone long before any scrape.
                gpu.hold(pid, _bytes(self._random.uniform(68, 74)), busy=99)
                await asyncio.sleep(0.06)

    async def _serve(self, gpu: SimulatedGpu) -> None:
        pid = self._start("serve.py", self._node.start_pod("inference", "chat-7d9f8", "server"), 6)
        load = 0.5
        while True:
            load = min(max(load + self._random.uniform(-0.08, 0.08), 0.15), 0.95)
            cache = PoolReport(
                name="kv-cache",
                gpu=gpu.uuid,
                within="pytorch",
                reserved_bytes=_bytes(32),
                used_bytes=_bytes(32 * load),
            )
            self._report("chat", pid, gpu, 50, 47.5, busy=int(70 * load), nested=[cache])
            await asyncio.sleep(1)

    async def _leak(self, gpu: SimulatedGpu) -> None:
        cgroup = self._node.start_pod("inference", "embedder-5c6b2", "worker")
        while True:
            pid = self._start("embed.py", cgroup, 3)
            for second in range(600):
                gpu.hold(pid, _bytes(4 + second / 30), busy=12)
                await asyncio.sleep(1)
            self._node.end_process(pid)

    async def _sit_idle(self, gpu: SimulatedGpu) -> None:
        pid = self._node.start_process("python3", "-m", "ipykernel_launcher", uid=_NOBODY, rss=2 * GIB)
        while True:
            self._report("notebook", pid, gpu, 18, 2.5)
            await asyncio.sleep(5)

    async def _crowd_out(self, gpu: SimulatedGpu) -> None:
        for job in itertools.count(4242, 2):
            victim = self._start("finetune.py", f"/slurm/uid_{_NOBODY}/job_{job}/step_0", 9)
            for _ in range(8):
                self._report("finetune", victim, gpu, 26, self._random.uniform(21, 25), busy=64)
                await asyncio.sleep(1)
            neighbor = self._start("sweep.py", f"/slurm/uid_{_NOBODY}/job_{job + 1}/step_0", 4)
            for size in (6, 12, 19, 25, 30, 33):
                self._report("sweep", neighbor, gpu, size, size - 1, busy=30)
                await asyncio.sleep(1)
            failure = OomReport(gpu=gpu.uuid, requested_bytes=2 * GIB, fatal=True)
            self._report("finetune", victim, gpu, 26, 25.7, ooms=[failure])
            await asyncio.sleep(1)
            self._node.end_process(victim)
            for _ in range(100):
                self._report("sweep", neighbor, gpu, 33, self._random.uniform(24, 32), busy=85)
                await asyncio.sleep(1)
            self._node.end_process(neighbor)
            await asyncio.sleep(65)
