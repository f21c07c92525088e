"""With this directory on PYTHONPATH, a Python process starts the agent when it first uses a GPU library.

Until then nothing is imported and no thread runs. Any Python 3 may run this file, so it uses no newer
syntax, and it never raises an error of its own.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
# Importing one of these counts as use.
_GPU_MODULES = frozenset(
    ("cuda.bindings", "cupy", "gpumemd.cuda", "numba.cuda", "pycuda", "rmm", "tensorflow")
)
_JAX_PLUGIN = "jax_plugins.xla_cuda"  # JAX imports it only when it starts its back ends.


def _is_loading(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _load_agent() -> object:
    if "gpumemd" not in sys.modules:
        machinery = sys.modules["_frozen_importlib"]
        if not machinery._find_spec(
            "gpumemd", None
        ).origin:  # A mere directory of that name, as a checkout is.
            machinery._load(_PackageFinder().find_spec("gpumemd"))
    return __import__("gpumemd.agent").agent


class _PackageFinder:
    """Last on `sys.meta_path`: finds gpumemd where it is not installed.

    The package's parent directory stays off `sys.path`, as it may be another environment's site-packages.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "gpumemd":
            return None
        source = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
        return sys.modules["_frozen_importlib_external"].spec_from_file_location(name, source)


class _GpuUseWatcher:
    """Sits on `sys.meta_path` to see imports, and finds nothing."""

    def __init__(self) -> None:
        self._started_in = 0  # A PID, since a forked child may need an agent of its own.
        self._waits_for_pytorch = self._watches_ctypes = False

    def start_agent(self) -> None:
        # PyTorch loads CUDA's libraries when it is imported, long before it uses them.
        if self._started_in == os.getpid() or _is_loading("torch"):
            return
        self._started_in = os.getpid()
        try:
            _load_agent().inject()  # type: ignore[attr-defined]
        except Exception as error:
            if sys.stderr:
                sys.stderr.write("gpumemd: the agent cannot start: " + repr(error) + "\n")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            if name in _GPU_MODULES or name.startswith(_JAX_PLUGIN):
                self._start_outside_import_lock()
            elif name == "ctypes" and not self._watches_ctypes and "gpumemd.agent" not in sys.modules:
                self._watch_ctypes()
            elif (
                not self._waits_for_pytorch and "torch.cuda" in sys.modules and not _is_loading("torch.cuda")
            ):
                self._waits_for_pytorch = True
                sys.modules["torch.cuda"]._lazy_call(self.start_agent)
        except Exception:
            pass

    def _start_outside_import_lock(self) -> None:
        """Finders run under the global import lock. Importing with it held can deadlock another thread."""
        sys.modules["_imp"].release_lock()
        try:
            self.start_agent()
        finally:
            sys.modules["_imp"].acquire_lock()

    def _watch_ctypes(self) -> None:
        # This runs at every audited call, even `id()`. A bound method would cost several times as much.
        def audit(event: str, arguments: "tuple[object, ...]") -> None:
            if event == "ctypes.dlsym":
                symbol = str(arguments[1])
                if symbol.startswith("cuda") or (symbol.startswith("cu") and symbol[2:3].isupper()):
                    self.start_agent()

        self._watches_ctypes = True
        sys.addaudithook(audit)

    def at_exit(self) -> None:
        """A library that the agent does not know can still end the job for want of GPU memory."""
        try:
            text = str(getattr(sys, "last_value", "")).lower()
            if "memory" in text or "alloc" in text:
                _load_agent().report_ending_unwatched()  # type: ignore[attr-defined]
        except Exception:
            pass


def _watch() -> None:
    watcher = _GpuUseWatcher()
    sys.meta_path.insert(0, watcher)
    sys.meta_path.append(_PackageFinder())  # type: ignore[arg-type]
    if "ctypes" in sys.modules:
        watcher.find_spec("ctypes")
    was_loaded = "atexit" in sys.modules
    __import__("atexit").register(watcher.at_exit)
    if not was_loaded:
        del sys.modules["atexit"]
    if not _GPU_MODULES.isdisjoint(sys.modules):
        watcher.start_agent()


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if sys.version_info >= (3, 10):
        _watch()
finally:
    _run_hidden_sitecustomize()
