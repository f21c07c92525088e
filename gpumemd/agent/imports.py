"""The agent's imports, kept apart from the job's: a project may have its own select.py or json.py.

This file is loaded first, so it uses only what Python has loaded before any program starts.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_machinery = sys.modules["_frozen_importlib"]
_PathFinder = sys.modules["_frozen_importlib_external"].PathFinder
_LIBRARY = os.path.dirname(os.__file__)
_STANDARD_PATH = [_LIBRARY, *(each for each in sys.path if os.path.basename(each) == "lib-dynload")]


def _standard_spec(name: str) -> "ModuleSpec | None":
    spec: ModuleSpec | None = (
        _machinery.BuiltinImporter.find_spec(name)
        or _machinery.FrozenImporter.find_spec(name)
        or _PathFinder.find_spec(name, _STANDARD_PATH)
    )
    return spec


def _is_the_jobs(spec: "ModuleSpec | None") -> bool:
    if not spec or not spec.has_location or not spec.origin:
        return False
    directory = os.path.dirname(spec.origin)
    return (
        os.path.dirname(directory) if spec.submodule_search_locations else directory
    ) not in _STANDARD_PATH


def _modules_under(packages: "set[str]") -> "list[str]":
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def unpatched(name: str) -> "Any":
    """A private copy of one of Python's C modules, which gevent and eventlet have not changed."""
    spec = _standard_spec(name)
    module = _machinery.module_from_spec(spec)
    module.__spec__.loader.exec_module(module)
    return module


def is_loaded(name: str) -> bool:
    """Whether the job has imported this module, to its end."""
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


class AgentFinder:
    """Tells the agent of the job's imports. Inside `with`, this thread finds the standard library first.

    It stays on `sys.meta_path`: taking it off would make an import in another thread skip a finder.
    """

    def __init__(self) -> None:
        self.on_import: Callable[[], None] = lambda: None
        self._thread: int | None = None
        self._found: set[str] = set()
        self._hidden: dict[str, Any] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if self._thread == _thread.get_ident() and name in sys.stdlib_module_names:
            self._found.add(name)
            return _standard_spec(name)
        self.on_import()
        return None

    def __enter__(self) -> None:
        loaded = sys.stdlib_module_names.intersection(list(sys.modules))
        theirs = {name for name in loaded if _is_the_jobs(getattr(sys.modules.get(name), "__spec__", None))}
        self._hidden = {name: sys.modules.pop(name) for name in _modules_under(theirs)}
        self._thread = _thread.get_ident()

    def __exit__(self, *_: object) -> None:
        self._thread = None
        in_the_way = {name for name in self._found if _is_the_jobs(_PathFinder.find_spec(name))}
        for name in _modules_under(in_the_way):
            del sys.modules[name]
        sys.modules.update(self._hidden)
        self._found, self._hidden = set(), {}


finder = AgentFinder()
sys.meta_path.insert(0, finder)
