"""The next step for each cause, with the setting's name in the job's framework."""

from gpumemd.accounting.explained_advice import Advice
from gpumemd.accounting.verdict import Evidence, Verdict
from gpumemd.model import Holder
from gpumemd.units import format_bytes

_LIMITS = {
    "pytorch": "torch.cuda.set_per_process_memory_fraction()",
    "jax": "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "cupy": "CUPY_GPU_MEMORY_LIMIT or the pool's set_limit()",
    "tensorflow": "the logical device's memory_limit",
    "rmm": "maximum_pool_size",
}
_AGAINST_FRAGMENTS = {
    "pytorch": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that it can use its cached pieces.",
    "jax": "Set XLA_PYTHON_CLIENT_ALLOCATOR=platform, which is slower but keeps no pieces.",
    "cupy": "Free arrays before making larger ones, or switch to cupy.cuda.MemoryAsyncPool.",
    "tensorflow": "Set TF_GPU_ALLOCATOR=cuda_malloc_async, so that the pool can use its cached pieces.",
}
_EMPTY_CACHE = {"pytorch": "torch.cuda.empty_cache()", "cupy": "the pool's free_all_blocks()"}
_LESS_PER_STEP = {
    "pytorch": "a smaller batch, torch.autocast or torch.utils.checkpoint",
    "jax": "a smaller batch, bfloat16 or jax.checkpoint",
    "tensorflow": "a smaller batch or the mixed_float16 policy",
}
_KEEP_LESS = {"pytorch": ", with .item() or .detach().cpu()", "jax": ", with float() or jax.device_get()"}

HOST_OOM = (
    "Ask for more host memory (Slurm's --mem, a pod's limits.memory), or use fewer data loader workers."
)


def advise(verdict: Verdict, evidence: Evidence, inside: Advice | None) -> Advice | None:
    """What the cause calls for, sharpened by the advice that the job's explanation gave."""
    plain, cause = _for_cause(verdict, evidence), verdict.cause
    if not (plain and inside) or (cause == "leak" and not inside.is_the_root):
        return Advice(plain, plain) if plain else None
    before = after = ""
    needs_room = not inside.is_the_root or evidence.framework == "jax"  # Its containers may keep its weights.
    if cause == "own_limit" and _higher_limit_helps(evidence) and needs_room:
        after = f" Or raise {_limit_setting(evidence)}."
    elif cause in ("neighbor", "outside_pools", "fragmentation") or (
        cause == "own_growth" and _about_sharing(evidence)
    ):
        before = f"{plain} To fit without that: "
    return Advice(f"{before}{inside.private}{after}", f"{before}{inside.public}{after}")


def _for_cause(verdict: Verdict, evidence: Evidence) -> str | None:
    framework = evidence.framework or ""
    less = _LESS_PER_STEP.get(framework, "smaller batches or inputs")
    match verdict.cause:
        case "neighbor" if verdict.culprit:
            return _about_neighbor(verdict.culprit, evidence)
        case "fragmentation":
            return _about_fragments(evidence, framework, less)
        case "own_limit":
            return _about_limit(evidence, less)
        case "leak":
            return (
                "Find what each step leaves on the GPU, such as a list of outputs or losses, "
                f"and keep only what you need{_KEEP_LESS.get(framework, '')}."
            )
        case "outside_pools":
            return (
                "Find what allocates beside the pool, and limit it: a second framework takes most of a GPU "
                "unless XLA_PYTHON_CLIENT_PREALLOCATE=false or TF_FORCE_GPU_ALLOW_GROWTH=true is set."
            )
        case "too_large":
            size = format_bytes(evidence.requested or 0)
            return f"Find the array of {size} and work on it in parts, or shrink it with {less}."
        case "own_growth":
            return _about_sharing(evidence) or f"Need less at once, with {less}, or take a larger GPU."
    return None


def _about_neighbor(culprit: Holder, evidence: Evidence) -> str:
    elsewhere = "Run the job on another GPU (CUDA_VISIBLE_DEVICES)"
    if culprit.pid is None:
        return f"{elsewhere}, or have the other users of this one make room."
    cached = (culprit.pool_reserved_bytes or 0) - (culprit.pool_used_bytes or 0)
    if cached >= evidence.shortfall and not evidence.is_small(cached):
        return f"{elsewhere}, or have PID {culprit.pid} give back its {format_bytes(cached)} of cache."
    return f"{elsewhere}, or have PID {culprit.pid} stopped or limited."


def _about_fragments(evidence: Evidence, framework: str, less: str) -> str:
    if evidence.outside_pool:
        return f"Empty the cache before that call, with {_EMPTY_CACHE.get(framework, 'a trim of the pool')}."
    if evidence.allocator in ("expandable_segments", "cudaMallocAsync"):
        return f"Its allocator already joins what pieces it can, so make room with {less}."
    return _AGAINST_FRAGMENTS.get(
        framework, "Allocate the large, lasting blocks first, and reuse blocks of one size."
    )


def _limit_setting(evidence: Evidence) -> str:
    return _LIMITS.get(evidence.framework or "", "the pool's limit")


def _higher_limit_helps(evidence: Evidence) -> bool:
    return evidence.free is None or (evidence.requested or 0) <= evidence.cached + evidence.free


def _about_limit(evidence: Evidence, less: str) -> str:
    setting, needed = _limit_setting(evidence), evidence.live + (evidence.requested or 0)
    if not _higher_limit_helps(evidence):
        return f"Use {less}: it needs {format_bytes(needed)} or more, which no {setting} can give it here."
    least = (
        f" to allow at least {format_bytes(needed)}"
        if needed > (evidence.victim.pool_limit_bytes or 0)
        else ""
    )
    return f"Raise {setting}{least}, or use {less}."


def _about_sharing(evidence: Evidence) -> str | None:
    """Where the job's graphs, or its other processes, took the room."""
    if 2 * evidence.graph_bytes > evidence.live:
        return "Capture fewer or smaller CUDA graphs, or let them share a torch.cuda.graph_pool_handle()."
    if any(not evidence.is_small(each.memory_bytes or 0) for each in evidence.siblings):
        return "Give each of the job's processes a GPU of its own (CUDA_VISIBLE_DEVICES), or smaller batches."
    return None
