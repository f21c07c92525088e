"""As much of PyTorch as explanations read: tensors, modules, optimizers and a recording allocator."""

import contextlib
import itertools
import math
import sys
from collections import Counter, deque
from types import ModuleType, SimpleNamespace

_addresses = itertools.count(1)


class OutOfMemoryError(RuntimeError):
    pass


class Allocator:
    """Serves as `torch.cuda` and `torch.cuda.memory`."""

    def __init__(self):
        self.memory, self.blocks, self.trace = self, {}, None
        self.live = self.peak = self.graph_pool = self.snapshots = 0
        self.counts = Counter()
        self.capacity, self.observers, self.at_start = math.inf, [], None
        self._tls = SimpleNamespace(is_initializing=False)

    def _lazy_call(self, call):
        call() if self.at_start is None else self.at_start.append(call)

    def _start(self):
        self._tls.is_initializing = True
        for call in self.at_start:
            call()
        self._tls.is_initializing, self.at_start = False, None

    def _fail(self, size):
        for observer in self.observers:
            observer(0, size, self.capacity, 50 << 30)
        raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size >> 20}.00 MiB.")

    def allocate(self, size):
        if self.at_start is not None:
            self._start()
        if self.live + size > self.capacity:
            self._fail(size)
        frames, frame = [], sys._getframe(1)
        while frame and self.trace is not None:
            if (code := frame.f_code).co_filename != __file__:
                frames.append({"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name})
            frame = frame.f_back
        address = next(_addresses)
        self.blocks[address] = {"addr": address, "size": size, "requested_size": size, "frames": frames}
        self._count("alloc", self.blocks[address], size)
        return address

    def free(self, address):
        block = self.blocks.pop(address)
        self._count("free_requested", block, 0)
        self._count("free_completed", block, -block["size"])

    def _count(self, action, block, change):
        self.live += change
        self.peak = max(self.peak, self.live)
        self.counts[action] += 1
        if self.trace is not None:
            self.trace.append({**block, "action": action})

    def is_initialized(self):
        return self.at_start is None

    def device_count(self):
        return 1

    def get_allocator_backend(self):
        return "native"

    def memory_stats_as_nested_dict(self, device):
        if not self.is_initialized():
            return {}
        sizes = {"all": {"current": self.live, "peak": self.peak}}
        return {
            **dict.fromkeys(("allocated_bytes", "requested_bytes", "reserved_bytes"), sizes),
            "active": {"all": {"current": len(self.blocks)}},
            "allocation": {
                "all": {"allocated": self.counts["alloc"], "freed": self.counts["free_completed"]}
            },
            "segment": {"all": {"allocated": 0, "freed": 0}},
        }

    def memory_snapshot(self, include_traces=True):
        def segment(address, pool, size, blocks):
            sizes = {"total_size": size, "allocated_size": size if blocks else 0}
            return {"device": 0, "address": address, "segment_pool_id": pool, "blocks": blocks, **sizes}

        self.snapshots += 1
        blocks = [{**block, "state": "active_allocated"} for block in list(self.blocks.values())]
        return [
            segment(0, (0, 1), self.graph_pool, []),
            *(segment(b["addr"], (0, 0), b["size"], [b]) for b in blocks),
        ]

    def _snapshot(self):
        return {"segments": self.memory_snapshot(), "device_traces": [list(self.trace or ())]}

    def _record_memory_history(self, enabled="all", context="all", stacks="all", max_entries=None):
        self.trace = deque(maxlen=max_entries) if enabled else None


class Storage:
    device = SimpleNamespace(type="cuda", index=0)

    def __init__(self, size):
        self._cdata = None
        self._size, self._allocator = size, sys.modules["torch"].cuda
        self._cdata = self._allocator.allocate(size)

    def nbytes(self):
        return self._size

    def __del__(self):
        if self._cdata:
            self._allocator.free(self._cdata)


class Tensor:
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_storage",
        "grad",
        "grad_fn",
        "is_leaf",
        "requires_grad",
        "shape",
    )

    def __new__(cls, size=0, *, view_of=None, grad_fn=None):
        storage = view_of._storage if view_of else Storage(size)  # If this fails, there is no tensor.
        self = super().__new__(cls)
        self._storage, self.shape = storage, (size // 4,)
        self.grad, self.grad_fn, self.is_leaf = None, grad_fn, grad_fn is None
        self.requires_grad = grad_fn is not None or cls is Parameter
        return self

    def untyped_storage(self):
        return Tensor._storage.__get__(self)


class Parameter(Tensor):
    pass


class MulBackward0:
    """Keeps memory that no variable reaches, until backward frees it."""

    _raw_saved_self = property(lambda self: SimpleNamespace(data=self.saved))
    next_functions = property(lambda self: ())

    def __init__(self, size):
        self.saved = Storage(size)


class Module:
    def __init__(self, weight=None, **children):
        self.training, self._modules = True, children
        self._parameters = {"weight": weight} if weight else {}


class Optimizer:
    def __init__(self, weights):
        self.state, self.param_groups = {}, [{"params": list(weights)}]


class Adam(Optimizer):
    __module__ = "torch.optim.adam"


def make():
    torch = ModuleType("torch")
    torch.__version__, torch.Tensor, torch.cuda = "2.11", Tensor, Allocator()
    torch.nn = SimpleNamespace(Module=Module, Parameter=Parameter)
    torch.optim = SimpleNamespace(Optimizer=Optimizer)
    torch._C = SimpleNamespace(
        DisableTorchFunction=contextlib.nullcontext,
        _FunctionBase=type("FunctionBase", (), {}),
        _current_graph_task_id=lambda: -1,
        _cuda_isHistoryEnabled=lambda: torch.cuda.trace is not None,
        _cuda_attach_out_of_memory_observer=torch.cuda.observers.append,
    )
    return torch


def install(uuid, capacity):
    """For a whole process. CUDA starts at the first allocation, and the pool is limited to `capacity`."""
    torch = make()
    torch.cuda.capacity, torch.cuda.at_start = capacity, []
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=uuid[4:], total_memory=80 << 30)
    sys.modules.update({"torch": torch, "torch.cuda": torch.cuda})
