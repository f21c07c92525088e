"""Jobs that run on the stand-in for PyTorch, as scripts of a user's."""

import textwrap
from pathlib import Path

from gpumemd.units import GIB

# The stand-in is loaded as if it were installed, so that its frames are not the user's.
_PRELUDE = """\
import sys, types
stand_in = sys.modules["stand_in"] = types.ModuleType("stand_in")
stand_in.__file__ = "/site-packages/torch/stand_in.py"
exec(compile({source!r}, stand_in.__file__, "exec"), vars(stand_in))
stand_in.install({uuid!r}, {capacity})
from stand_in import *
import colorsys  # Any import lets the injected agent see PyTorch.
GIB = {gib}
"""

KEEPS_OUTPUTS = """
    def validate(steps):
        secret_history = []
        for _ in range(steps):
            secret_history.append(Tensor(2 * GIB))  # Fails.

    model = Module(Parameter(GIB))
"""


def on_stand_in(code, gpu, capacity=20 * GIB):
    source = Path(__file__).with_name("standin_torch.py").read_text()
    return _PRELUDE.format(source=source, uuid=gpu.uuid, capacity=capacity, gib=GIB) + textwrap.dedent(code)


def line_with(text, code):
    return next(number for number, line in enumerate(code.splitlines(), 1) if text in line and number > 8)
