"""The small node that `gpumemd serve --demo` plays."""

import asyncio
import itertools
import random
from collections.abc import Callable, Sequence

from gpumemd.explanation import Explanation, JobInternals, Roles, SourceLine, TensorHolder, TrainingFacts
from gpumemd.reports import OomReport, PoolReport, Report
from gpumemd.simulator.node import SimulatedGpu, SimulatedNode
from gpumemd.units import GIB, MIB

_CONTEXT = 620 * MIB
_NOBODY = 65534


def _bytes(gib: float) -> int:
    return int(gib * GIB) // (2 * MIB) * (2 * MIB)


def _explanation(where: SourceLine, saved: float, other: float, *holders: TensorHolder) -> Explanation:
    """Of a forward pass, in a model with 2 GiB of weights and Adam's state."""
    roles = Roles(2 * GIB, 2 * GIB, 4 * GIB, _bytes(saved), _bytes(other))
    training = TrainingFacts(2 * GIB, 2 * GIB, 4 * GIB, activations_bytes=_bytes(saved), forward_ratio=0.9)
    return Explanation("pytorch", "forward", roles, training, private=JobInternals(where, holders))


class Demo:
    """Two training ranks with spikes, a server, a slow leak, an idle holder, and Slurm jobs that end."""

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._gpus = [node.add_gpu(unattributed=9 * MIB) for _ in range(4)]
        self._random = random.Random(0)
        self._slurm_jobs = itertools.count(4242)

    async def play(self, put_client: Callable[[str, Report], None]) -> None:
        self._put_client = put_client
        first, second, third, fourth = self._gpus
        await asyncio.gather(
            self._train(first),
            self._train(second),
            self._serve(third),
            self._leak(third),
            self._sit_idle(fourth),
            self._run_slurm_jobs(fourth),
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

    async def _run_slurm_jobs(self, gpu: SimulatedGpu) -> None:
        while True:
            await self._crowd_out(gpu)
            await self._keep_outputs(gpu)
            pid = self._submit("distill.py", 7)
            for _ in range(150):
                self._report("distill", pid, gpu, 33, self._random.uniform(12, 19), busy=85)
                await asyncio.sleep(1)
            self._node.end_process(pid)

    def _submit(self, script: str, rss_gib: float) -> int:
        return self._start(script, f"/slurm/uid_{_NOBODY}/job_{next(self._slurm_jobs)}/step_0", rss_gib)

    async def _fail(self, name: str, pid: int, gpu: SimulatedGpu, reserved: float, why: Explanation) -> None:
        assert why.roles
        failure = OomReport(
            gpu=gpu.uuid, requested_bytes=2 * GIB, fatal=True, framework="pytorch", explanation=why
        )
        self._report(name, pid, gpu, reserved, why.roles.live_bytes / GIB, ooms=[failure])
        await asyncio.sleep(1)
        self._node.end_process(pid)

    async def _crowd_out(self, gpu: SimulatedGpu) -> None:
        victim = self._submit("finetune.py", 9)
        for _ in range(8):
            self._report("finetune", victim, gpu, 26, self._random.uniform(21, 25), busy=64)
            await asyncio.sleep(1)
        neighbor = self._submit("sweep.py", 4)
        for size in (6, 12, 19, 25, 30, 33):
            self._report("sweep", neighbor, gpu, size, size - 1, busy=30)
            await asyncio.sleep(1)
        where = SourceLine("finetune.py", 88, "step")
        batch = TensorHolder("images", "tensor", _bytes(0.7), shape=(312, 3, 448, 448), where=where)
        await self._fail("finetune", victim, gpu, 26, _explanation(where, 17, 0.7, batch))
        await asyncio.sleep(5)
        self._node.end_process(neighbor)

    async def _keep_outputs(self, gpu: SimulatedGpu) -> None:
        pid, steps = self._submit("segment.py", 6), 25
        for step in range(steps + 1):
            self._report("segment", pid, gpu, 9.5 + 2 * step, 9 + 2 * step, busy=71)
            await asyncio.sleep(0.6)
        where = SourceLine("segment.py", 42, "validate")
        history = TensorHolder("history", "list", 2 * steps * GIB, steps, steps, where=where)
        await self._fail("segment", pid, gpu, 59.5, _explanation(where, 1, 2 * steps, history))
