"""Reads PyTorch's tensors, modules and optimizers for a search. Use it with `__torch_function__` disabled."""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from typing import Any

from gpumemd.agent.explain import objects
from gpumemd.agent.explain.gradient_guard import GradientGuard
from gpumemd.agent.explain.search import TensorHolding
from gpumemd.agent.explain.tally import DeviceTally, Piece, Role

HOST = -1
_BLOCK = 512  # The allocator rounds every request up to this.
_LEAST_SUMMED_GRAPHS = 8  # A loss may well be a sum of fewer terms.
_MOST_NODES = 100
_MOST_PROBES = 16


class TorchTensors:
    def __init__(self, torch: Any, device_type: str, deadline: float) -> None:
        self.tallies: defaultdict[int, DeviceTally] = defaultdict(DeviceTally)
        self.trainable_bytes: Counter[int] = Counter()
        self.modules: list[object] = []
        self.optimizers: list[object] = []
        self._torch, self._device_type, self._deadline = torch, device_type, deadline
        self._tensor = torch.Tensor
        self._guard = GradientGuard()
        self._parameters: set[int] = set()
        self._wrappers: dict[int, bool] = {}

    def is_tensor(self, cls: type) -> bool:
        return type.__subclasscheck__(self._tensor, cls)

    def is_model_part(self, cls: type) -> bool:
        return any(
            type.__subclasscheck__(b, cls) for b in (self._torch.nn.Module, self._torch.optim.Optimizer)
        )

    def is_module(self, value: object) -> bool:
        return objects.is_a(value, self._torch.nn.Module)

    def take_model_part(self, part: object) -> None:
        if self.is_module(part):
            self.modules.append(part)
            return
        variables = objects.namespace(part)
        state: Any = variables.get("state")
        if not objects.is_a(state, dict):  # It only wraps another optimizer.
            return
        self.optimizers.append(part)
        for parameter in itertools.chain.from_iterable(map(self.trained_by, self.groups_of(part))):
            if time.monotonic() > self._deadline:
                return
            self._take_parameter(parameter)
        for entry in dict.values(state):
            if time.monotonic() > self._deadline:
                return
            for value in dict.values(entry) if objects.is_a(entry, dict) else ():
                self._take(value, Role.OPTIMIZER)

    def take_tensor(self, tensor: object, holding: TensorHolding) -> bool:
        if objects.is_a(tensor, self._torch.nn.Parameter) or self._is_wrapped_parameter(tensor):
            self._take_parameter(tensor)
            return True
        pieces = [piece for piece in self.pieces(tensor) if piece[0] != HOST]
        has_graph = bool(pieces) and not self._read(tensor, "is_leaf")
        for device, key, size in pieces:
            tally = self.tallies[device]
            tally.add(key, size, Role.OTHER, holding)
            if has_graph:
                tally.with_graph[holding] += 1
            if has_graph or holding.root.in_pass:
                tally.of_the_pass.add(key)
        if pieces:
            holding.tensors.append(tensor)
            if not has_graph:
                self._take_gradient(tensor)
        return bool(pieces)

    def groups_of(self, optimizer: object) -> list[dict[str, Any]]:
        groups = objects.namespace(optimizer).get("param_groups")
        return [group for group in groups if type(group) is dict] if type(groups) is list else []

    def trained_by(self, group: dict[str, Any]) -> list[object]:
        listed = group.get("params")
        tensors = [p for p in listed if self.is_tensor(type(p))] if type(listed) is list else []
        return [tensor for tensor in tensors if self._read(tensor, "requires_grad")]

    def pieces(self, tensor: object, depth: int = 0) -> list[Piece]:
        if not self.is_tensor(type(tensor)) or depth > 2:
            return []
        if self._is_wrapper(type(tensor)):
            inner = objects.Anatomy.of(type(tensor)).attributes(tensor)
            return [piece for _, value in inner for piece in self.pieces(value, depth + 1)]
        try:
            storage = self._tensor.untyped_storage(tensor)
        except RuntimeError:  # Such as a sparse tensor.
            return []
        device = storage.device
        if device.type not in (self._device_type, "cpu"):
            return []
        ordinal = (device.index or 0) if device.type == self._device_type else HOST
        return [(ordinal, storage._cdata, -(-storage.nbytes() // _BLOCK) * _BLOCK)]

    def shape(self, tensor: object) -> tuple[int, ...]:
        if self.is_tensor(type(tensor)) and not self._is_wrapper(type(tensor)):
            with contextlib.suppress(RuntimeError):  # A nested tensor has none.
                return tuple(self._read(tensor, "shape"))
        return ()

    def has_live_graph(self, device: int, may_probe: bool) -> bool:
        holdings = itertools.islice(self.tallies[device].with_graph, _MOST_PROBES)
        ends = (tensor for holding in holdings for tensor in holding.tensors[:2] + holding.tensors[-2:])
        nodes = (node for tensor in ends if (node := self._read(tensor, "grad_fn")) is not None)
        return any(not may_probe or _still_saves(node, self._torch._C._FunctionBase) for node in nodes)

    def graphs_in(self, holding: TensorHolding, may_probe: bool) -> int:
        """Backward frees what a graph saved, so a loss that is kept after it costs next to nothing."""
        nodes = (self._read(tensor, "grad_fn") for tensor in holding.tensors)
        oldest = next((node for node in nodes if node is not None), None)
        if oldest is None:
            return 0
        count = max(tally.with_graph[holding] for tally in self.tallies.values())
        if holding.kind == "tensor":  # As after `total += loss`.
            terms = 0
            while objects.class_name(type(oldest)) == "AddBackward0" and terms < 10 * _MOST_NODES:
                (earlier, _), (term, _) = oldest.next_functions
                oldest, terms = term if earlier is None else earlier, terms + 1
            count = terms if terms >= _LEAST_SUMMED_GRAPHS and not self.shape(holding.tensors[0]) else 1
        return (
            count if count == 1 or not may_probe or _still_saves(oldest, self._torch._C._FunctionBase) else 0
        )

    def _take_parameter(self, parameter: object) -> None:
        trainable = self._read(parameter, "requires_grad") and self._read(parameter, "is_leaf")
        for device, key, size in self.pieces(parameter):
            self.tallies[device].add(key, size, Role.PARAMETER)
            if trainable and key not in self._parameters:
                self._parameters.add(key)
                self.trainable_bytes[device] += size
        if trainable:
            self._take_gradient(parameter)

    def _take_gradient(self, tensor: object) -> None:
        if self._guard.is_safe():
            self._take(self._read(tensor, "grad"), Role.GRADIENT)

    def _take(self, tensor: object, role: Role) -> None:
        for device, key, size in self.pieces(tensor):
            self.tallies[device].add(key, size, role)

    def _read(self, tensor: object, name: str) -> Any:
        """As `Tensor` would, whatever a subclass overrides."""
        return getattr(self._tensor, name).__get__(tensor)

    def _is_wrapper(self, cls: type) -> bool:
        """Such as a DTensor or a quantized weight, whose memory is in the tensors that it wraps."""
        if id(cls) not in self._wrappers:
            subclasses = itertools.takewhile(lambda base: base is not self._tensor, objects.bases(cls))
            self._wrappers[id(cls)] = any(
                "__torch_dispatch__" in objects.class_namespace(s) for s in subclasses
            )
        return self._wrappers[id(cls)]

    def _is_wrapped_parameter(self, tensor: object) -> bool:
        return type(tensor) is not self._tensor and objects.namespace(tensor).get("_is_param") is True


def _still_saves(node: Any, python_node: Any) -> bool:
    """Yes, if there is no telling. Reads the raw slots, since unpacking would run the job's hooks."""
    queue, freed = [node], False
    for node in itertools.islice(queue, _MOST_NODES):
        if node is None:
            continue
        # A function that is written in Python, or compiled, is read as its base class would.
        fields = objects.class_namespace(python_node if objects.is_a(node, python_node) else type(node))
        for name in (name for name in fields if name.startswith("_raw_saved_")):
            try:
                saved = fields[name].__get__(node)
                slots = saved if type(saved) is tuple else (saved,)
                if any(getattr(slot, "data", True) is not None for slot in slots):
                    return True
            except RuntimeError:
                pass
            freed = True
        if "next_functions" in fields:
            queue += [following for following, _ in fields["next_functions"].__get__(node)]
    return not freed
