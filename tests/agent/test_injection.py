"""An injected agent leaves a process alone until it uses a GPU, and its own modules even then."""

import venv

import pytest

from gpumemd import __version__
from harness import gpumemd

THREADS = "import os\ndef threads(): return len(os.listdir('/proc/self/task'))\n"
OWN_MODULES = ("select", "json", "socket", "selectors", "typing", "copy", "re", "enum", "opcode", "termios")


def test_it_imports_nothing(run_script):
    code = "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}))"
    assert run_script(code).stdout == run_script(code, PYTHONPATH="").stdout


@pytest.mark.parametrize(
    "use",
    [
        "torch.cuda.init()",
        "hasattr(ctypes.CDLL(None), 'cuInit')",
        "hasattr(ctypes.CDLL(None), 'cudaMalloc')",
        *[f"import {name}" for name in ("cupy", "jax_plugins.xla_cuda13", "tensorflow", "pycuda")],
    ],
)
def test_its_thread_starts_when_a_gpu_library_is_used(use, run_script, scratch):
    (scratch / "jax_plugins").mkdir()
    for name in ("cupy", "jax_plugins/__init__", "jax_plugins/xla_cuda13", "tensorflow", "pycuda"):
        (scratch / f"{name}.py").touch()
    code = "import ctypes, jax_plugins, torch; ctypes.CDLL(None).cuserid\n"
    code += f"print(threads()); {use}; print(threads())"
    assert run_script(THREADS + code).stdout.split() == ["1", "2"]


@pytest.mark.parametrize("order", ["{own}; {use}", "{use}; {own}"])
def test_a_projects_modules_stay_its_own(order, run_script, scratch, listener):
    built_in = run_script("import sys; print(*sys.modules, *sys.builtin_module_names)").stdout.split()
    names = [name for name in OWN_MODULES if name not in built_in]
    for name in names:
        (scratch / f"{name}.py").write_text("print(__name__)")
    own = f"import {', '.join(names)}"
    result = run_script(order.format(own=own, use="import torch; torch.cuda.hold(8, 5)") + f"; {own}")
    assert (result.stdout.split(), result.stderr) == (names, "")
    assert listener.all()[-1]["pools"][0]["used_bytes"] == 5


def test_a_copy_works_where_nothing_is_installed_and_an_existing_sitecustomize_runs(
    run_script, scratch, listener
):
    venv.create(scratch / "bare", symlinks=True)
    (scratch / "site").mkdir()
    (scratch / "site" / "sitecustomize.py").write_text("marker = 'theirs'")
    path = gpumemd("inject", scratch / "copy").stdout.strip().removeprefix("PYTHONPATH=")
    stand_ins = __file__.replace("test_injection.py", "stand_ins")
    result = run_script(
        "import gpumemd, sitecustomize, sys, torch; torch.cuda.hold(8, 5)\n"
        "print(sitecustomize.marker, sys.modules['gpumemd'].__file__, 'gpumemd.counters' in sys.modules)",
        python=scratch / "bare/bin/python",
        PYTHONPATH=f"{path}:{scratch}/site:{stand_ins}",
    )
    assert result.stdout.split() == ["theirs", f"{scratch}/copy/gpumemd/__init__.py", "False"]
    assert {report["agent"] for report in listener.all()} == {__version__}


def test_a_process_without_pools_stays_unseen(run_script, listener):
    run_script("import torch; torch.cuda.init()")
    run_script("raise MemoryError('out of memory')", status=1)
    assert listener.all() == []


def test_registering_keeps_the_name_and_the_permission_to_trim(run_script, listener):
    run_script("import gpumemd; gpumemd.register()", GPUMEMD_CLIENT_NAME="given", GPUMEMD_ALLOW_TRIM="1")
    assert {(report["name"], report["allow_trim"]) for report in listener.all()} == {("given", True)}


def test_a_child_forked_before_cuda_starts_reports_and_one_forked_after_does_not(run_script, listener):
    run_script("""
        import os, sys, torch
        def in_child(used):
            if not os.fork():
                torch.cuda.hold(8, used); sys.exit()
            os.wait()
        in_child(1); torch.cuda.hold(8, 2); in_child(3)
    """)
    assert {pool["used_bytes"] for report in listener.all() for pool in report["pools"]} - {0} == {1, 2}


@pytest.mark.parametrize("order", ["{patch}; {register}", "{register}; {patch}"])
@pytest.mark.parametrize(
    "patch", ["import gevent.monkey; gevent.monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"]
)
def test_green_threads_change_nothing(patch, order, run_script, listener):
    code = order.format(patch=patch, register="import gpumemd; client = gpumemd.register()")
    code += "\nclient.add_pool('p', lambda: (8, 5)); client.report_oom(3)\n"
    code += "import time; time.sleep(0.01); print(threads())"
    result = run_script(THREADS + code)
    assert int(result.stdout) >= 2
    assert not any(word in result.stderr for word in ("gpumemd:", "RLock", "Traceback"))
    assert listener.all()[-1]["pools"][0]["used_bytes"] == 5
