"""gpumemd shows where GPU memory goes.

The public names load when they are first used, so importing this costs next to nothing.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpumemd import counters, cuda
    from gpumemd.agent import Client, register
    from gpumemd.monitor import MemoryMonitor
    from gpumemd.usage import process_usage

__version__ = "0.2.0"
__all__ = ["Client", "MemoryMonitor", "counters", "cuda", "process_usage", "register"]

_HOMES = {"Client": "agent", "register": "agent", "MemoryMonitor": "monitor", "process_usage": "usage"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'gpumemd' has no attribute {name!r}")
        module = importlib.import_module(f"gpumemd.{_HOMES.get(name, name)}")
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value
