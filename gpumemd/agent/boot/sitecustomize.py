"""With this directory on PYTHONPATH, every Python process starts the agent.

Any Python 3 may run this file, so it uses no newer syntax, and it never raises an error of its own.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_agent() -> None:
    import importlib.util

    if importlib.util.find_spec("gpumemd") is None:
        # Only our package is loaded. Its parent directory may be another environment's site-packages.
        package = os.path.dirname(os.path.dirname(_HERE))
        spec = importlib.util.spec_from_file_location("gpumemd", os.path.join(package, "__init__.py"))
        assert spec
        assert spec.loader
        sys.modules["gpumemd"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gpumemd"])
    importlib.import_module("gpumemd.agent").inject()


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
    _run_hidden_sitecustomize()
finally:
    try:
        if sys.version_info >= (3, 10):
            _start_agent()
    except Exception:
        pass
