"""Works out what a PyTorch job will need once it is under way, from its modules and optimizers."""

from collections.abc import Iterator
from typing import Any

from gpumemd.agent.explain import objects
from gpumemd.agent.explain.stacks import Stack
from gpumemd.agent.explain.torch_tensors import HOST, TorchTensors
from gpumemd.agent.explain.variables import local_variables
from gpumemd.explanation import Phase, Roles, TrainingFacts

_MOST_MODULES = 10_000
# How many copies of the weights each of PyTorch's optimizers keeps, and the options that add one.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD"), 1),
    "SGD": 0,
}
_ONE_MORE_COPY = ("amsgrad", "momentum", "centered")


def training_facts(
    found: TorchTensors, device: int, roles: Roles, stack: Stack, phase: Phase | None
) -> TrainingFacts:
    tally = found.tallies[device]
    callers = (dict(local_variables(call.frame)).get("self") for call in stack if call.is_module_call)
    running = [module for module in callers if found.is_module(module)]
    on_host = sum(found.tallies[HOST].sizes.values()) if phase == "loading" else 0
    trained, state, scratch = _optimizers_need(found, device)
    modes = [objects.namespace(module).get("training") for module in running or found.modules]
    return TrainingFacts(
        weights_bytes=roles.parameters_bytes + on_host,
        full_gradients_bytes=max(roles.gradients_bytes, trained or found.trainable_bytes[device]),
        full_optimizer_bytes=max(roles.optimizer_bytes, state) if found.optimizers else None,
        step_scratch_bytes=scratch,
        activations_bytes=roles.saved_for_backward_bytes + tally.other_bytes(tally.of_the_pass),
        forward_ratio=_forward_ratio(found, running) if running and phase == "forward" else None,
        # A wrapper such as Lightning's keeps its own mode, and a frozen part may be in eval mode alone.
        evaluating=bool(modes) and all(mode is False for mode in modes),
    )


def _optimizers_need(found: TorchTensors, device: int) -> tuple[int, int, int]:
    """The bytes that they train, their state, and what one step borrows."""
    counted: set[int] = set()
    trained = state = scratch = 0
    for optimizer in found.optimizers:
        module = objects.class_namespace(type(optimizer)).get("__module__")
        is_pytorchs = type(module) is str and module.startswith("torch.optim")
        copies = _COPIES.get(objects.class_name(type(optimizer))) if is_pytorchs else None
        for group in found.groups_of(optimizer):
            pieces = (
                piece for weight in found.trained_by(group)[:_MOST_MODULES] for piece in found.pieces(weight)
            )
            sizes = {key: size for on, key, size in pieces if on == device and key not in counted}
            counted.update(sizes)
            size = sum(sizes.values())
            trained += size
            if copies is not None:
                state += size * (copies + sum(_is_set(group.get(option)) for option in _ONE_MORE_COPY))
                if copies and not _is_set(group.get("fused")) and group.get("foreach") is not False:
                    scratch += size
    return trained, state, scratch


def _is_set(option: object) -> bool:
    return (type(option) is bool or type(option) is float) and bool(option)


def _forward_ratio(found: TorchTensors, running: list[object]) -> float | None:
    """Takes the layers to run in the order of their definition, and the innermost to be half done.

    A linear layer's activations go with its width. A convolution's do not, so there all count the same.
    """
    layers = list(_layers(running[-1], set(), ()))
    shapes = [found.shape(_table(layer, "_parameters").get("weight")) for layer, _ in layers]
    if any(len(shape) > 2 for shape in shapes) or not any(shapes):
        widths = [1] * len(layers)
    else:
        widths = [
            shape[-1 if "Embedding" in objects.class_name(type(layer)) else 0] if shape else 0
            for (layer, _), shape in zip(layers, shapes, strict=True)
        ]
    for module in running:
        if inside := [i for i, (_, parents) in enumerate(layers) if id(module) in parents]:
            done = sum(widths[: inside[0]]) + sum(widths[i] for i in inside) / 2
            return (round(done / sum(widths), 4) or None) if done else None
    return None


def _layers(
    module: object, seen: set[int], parents: tuple[int, ...]
) -> Iterator[tuple[object, tuple[int, ...]]]:
    """Each module under this one, with the identities of itself and its parents."""
    if id(module) in seen or len(seen) >= _MOST_MODULES or len(parents) > 50:
        return
    seen.add(id(module))
    parents += (id(module),)
    yield module, parents
    for child in _table(module, "_modules").values():
        yield from _layers(child, seen, parents)


def _table(module: object, name: str) -> dict[str, Any]:
    table: Any = objects.namespace(module).get(name)
    return dict(dict.items(table)) if objects.is_a(table, dict) else {}
