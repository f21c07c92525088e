import ast
from pathlib import Path

import gpumemd.accounting

IMPURE = {
    "asyncio",
    "datetime",
    "logging",
    "os",
    "pathlib",
    "psutil",
    "socket",
    "sqlite3",
    "threading",
    "time",
}


def test_the_engine_imports_nothing_that_does_io_or_reads_a_clock():
    for path in Path(gpumemd.accounting.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {each.module for each in nodes if isinstance(each, ast.ImportFrom)}
        imported |= {name.name for each in nodes if isinstance(each, ast.Import) for name in each.names}
        assert not imported & IMPURE, path
