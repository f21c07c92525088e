"""As much of PyTorch as the agent touches, with its locks."""

import os
import threading  # noqa: F401

from torch import _C, cuda, nn  # noqa: F401

__version__ = os.environ.get("TORCH_VERSION", "2.11.0")


class OutOfMemoryError(RuntimeError):
    pass
