"""Gives the C library's free memory back to the system."""

import ctypes


def release_free_memory() -> None:
    """For after the imports: compiling a module that has no bytecode leaves up to 10 MiB behind."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none, and needs none.
        trim(0)
