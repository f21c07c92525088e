"""What to change in a job that ran out of memory, from its explanation. Thin evidence gets no advice."""

import math
from typing import NamedTuple

from gpumemd.explanation import LEAST_KEPT, Explanation, Roles, TensorHolder, TrainingFacts
from gpumemd.units import format_bytes

_NEARLY_FULL = 0.8  # Below this share of the memory, the job's contents are not why it failed.
_DOMINANT = 0.4
_HEADROOM = 0.75  # For fragmentation, and for what the rest of the step needs.


class Advice(NamedTuple):
    private: str
    public: str  # Quotes nothing from inside the job.
    is_the_root: bool = False  # It names a mistake, which a little more room would only put off.


class _Failure(NamedTuple):
    explanation: Explanation
    roles: Roles
    training: TrainingFacts
    holders: list[TensorHolder]  # Those that outlive a pass.
    requested: int
    available: int


def advise(
    explanation: Explanation, requested_bytes: int | None, available_bytes: int | None
) -> Advice | None:
    """`available_bytes` is the most that the pool could have held: its limit, or what others left it."""
    roles, requested = explanation.roles, requested_bytes or 0
    if not roles:
        return None
    available = available_bytes or roles.live_bytes
    if (
        roles.live_bytes + requested
        < (_DOMINANT if explanation.after_unwinding else _NEARLY_FULL) * available
    ):
        return None
    holders = [h for h in explanation.private.holders if not h.in_pass] if explanation.private else []
    failure = _Failure(
        explanation, roles, explanation.training or TrainingFacts(), holders, requested, available
    )
    rules = [_needless_autograd, _kept_graphs, _kept_tensors]
    if available_bytes:
        rules = [_weights_too_large, _state_too_large, *rules, _step_too_large, _batch_too_large]
    return next(filter(None, (rule(failure) for rule in rules)), None)


def _for_all(text: str) -> Advice:
    return Advice(text, text)


def _root_for_all(text: str) -> Advice:
    return Advice(text, text, is_the_root=True)


def _naming(holder: TensorHolder, text: str) -> Advice:
    unnamed = "One variable" if holder.kind == "tensor" else f"One {holder.kind}"
    return Advice(f"`{holder.name}` {text}", f"{unnamed} {text}", is_the_root=True)


def _state_bytes(training: TrainingFacts) -> int:
    return training.weights_bytes + training.full_gradients_bytes + (training.full_optimizer_bytes or 0)


def _weights_too_large(failure: _Failure) -> Advice | None:
    weights, loading = failure.training.weights_bytes, failure.explanation.phase == "loading"
    if not loading or weights < max(_DOMINANT * failure.available, _NEARLY_FULL * failure.roles.live_bytes):
        return None
    needed = max(weights, failure.roles.parameters_bytes + failure.requested)
    return _root_for_all(
        f"The weights alone need at least {format_bytes(needed)}, and the job can have "
        f"{format_bytes(failure.available)}. No batch size helps. Load them in a smaller type, "
        "or spread them over more GPUs."
    )


def _state_too_large(failure: _Failure) -> Advice | None:
    training, needed = failure.training, _state_bytes(failure.training)
    trains = training.full_optimizer_bytes is not None or failure.explanation.phase == "backward"
    if not trains or needed <= failure.available:
        return None
    room = failure.available - training.weights_bytes - training.full_gradients_bytes
    remedy = "Train fewer weights (LoRA), use a smaller type, or shard them over more GPUs (FSDP)."
    if room > (1 - _HEADROOM) * failure.available:
        remedy = (
            f"Use an optimizer with well under {format_bytes(room)} of state (plain SGD has none), "
            "train fewer weights (LoRA), or shard them over more GPUs (FSDP)."
        )
    return _root_for_all(
        f"Weights, gradients and optimizer state need {format_bytes(needed)} in all, and the job can have "
        f"{format_bytes(failure.available)}. No batch size helps. {remedy}"
    )


def _step_too_large(failure: _Failure) -> Advice | None:
    state, scratch = _state_bytes(failure.training), failure.training.step_scratch_bytes
    if not scratch or state + scratch <= failure.available or failure.explanation.phase != "optimizer_step":
        return None
    return _for_all(
        f"Weights, gradients and optimizer state need {format_bytes(state)}, and the step borrows "
        f"{format_bytes(scratch)} more. No batch size helps. Give the optimizer fused=True or foreach=False."
    )


def _graphs_dominate(failure: _Failure) -> bool:
    """Of what is not the model's own, which can be most of the card."""
    roles = failure.roles
    rest = roles.live_bytes - roles.parameters_bytes - roles.gradients_bytes - roles.optimizer_bytes
    return roles.saved_for_backward_bytes >= max(_DOMINANT * rest, 0.1 * roles.live_bytes, 1)


def _needless_autograd(failure: _Failure) -> Advice | None:
    if (
        not failure.training.evaluating
        or failure.explanation.phase == "backward"
        or not _graphs_dominate(failure)
    ):
        return None
    saved = format_bytes(failure.roles.saved_for_backward_bytes)
    text = (
        f"The model is in eval mode, yet autograd has saved {saved} for a backward pass. "
        "Run the evaluation under torch.no_grad()."
    )
    if kept := _kept_tensors(failure, _DOMINANT / 4):
        return Advice(f"{text} {kept.private}", f"{text} {kept.public}", is_the_root=True)
    if not _graph_keeper(failure) and (share := _share_that_fits(failure)):
        text += f" If this pass does train, use about {share} of the batch."
    return _root_for_all(text)


def _graph_keeper(failure: _Failure) -> TensorHolder | None:
    keepers = (holder for holder in failure.holders if holder.graphs >= LEAST_KEPT)
    return max(keepers, key=lambda holder: holder.graphs, default=None)


def _kept_graphs(failure: _Failure) -> Advice | None:
    keeper = _graph_keeper(failure)
    if not keeper or not _graphs_dominate(failure):
        return None
    remedy = ".item()" if not keeper.shape else ".detach().cpu()"
    return _naming(
        keeper,
        f"keeps {keeper.graphs} results with their autograd graphs, and so what was saved for backward. "
        f"Keep only the values, with {remedy}.",
    )


def _kept_tensors(failure: _Failure, share: float = _DOMINANT) -> Advice | None:
    roles = failure.roles
    rest = roles.live_bytes - roles.parameters_bytes - roles.gradients_bytes - roles.optimizer_bytes
    kept = [h for h in failure.holders if h.tensors >= LEAST_KEPT and (h.items or 0) > 0]
    if failure.explanation.cut_short:  # The container that was not finished has the rest.
        rest -= roles.unseen_bytes
    if not kept or sum(holder.size_bytes for holder in kept) < share * max(rest, failure.requested):
        return None
    largest = max(kept, key=lambda holder: holder.size_bytes)
    if failure.explanation.framework == "jax":  # Its weights are arrays in containers too.
        return _naming(
            largest,
            f"keeps {largest.tensors} arrays on the GPU. If they are results, keep only what you need, "
            "with float() or jax.device_get().",
        )
    remedy = ".detach().cpu()" if largest.graphs else ".cpu()"
    count = f"{'over ' if failure.explanation.cut_short else ''}{largest.tensors}"
    return _naming(
        largest, f"keeps {count} tensors on the GPU. Keep only what you need, with .item() or {remedy}."
    )


def _batch_too_large(failure: _Failure) -> Advice | None:
    if not (share := _share_that_fits(failure)):
        return None
    if failure.explanation.framework == "jax":
        return _for_all(
            f"One computation asked for {format_bytes(failure.requested)}. "
            f"If that goes with the batch, about {share} of this batch would fit."
        )
    text = f"Activations fill the memory. About {share} of this batch would fit."
    if failure.training.full_optimizer_bytes is not None or failure.explanation.phase == "backward":
        return _for_all(f"{text} Gradient accumulation keeps the effective batch size.")
    if _graphs_dominate(failure):
        return _for_all(f"{text} No optimizer was found: if nothing trains here, use torch.no_grad().")
    return _for_all(text)


def _share_that_fits(failure: _Failure) -> str | None:
    """Such as "1/4". It errs on the small side, since the pass had not reached its peak."""
    explanation, roles, training, _, requested, available = failure
    has_graph = roles.saved_for_backward_bytes > 0
    in_a_pass = explanation.phase in ("forward", "backward") or (has_graph and not explanation.phase)
    if not in_a_pass and not (explanation.framework == "jax" and requested > roles.live_bytes):
        return None
    activations = training.activations_bytes
    fixed = roles.live_bytes - activations
    if has_graph and (training.full_optimizer_bytes is not None or explanation.phase == "backward"):
        fixed += (
            _state_bytes(training) - roles.parameters_bytes - roles.gradients_bytes - roles.optimizer_bytes
        )
    if fixed >= available or activations + requested < 0.1 * available or roles.unseen_bytes > available / 2:
        return None
    # Only a pass that saves its activations needs more with each layer.
    progress = (training.forward_ratio if has_graph else None) or 1
    needed = (activations + requested) / progress + (0 if explanation.framework == "jax" else requested)
    return f"1/{2 ** max(1, math.ceil(math.log2(needed / (_HEADROOM * (available - fixed)))))}"
