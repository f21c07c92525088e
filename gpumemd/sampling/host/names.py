"""A process's name, from its command line. No argument may get out: arguments hold secrets."""

import os
import re

from gpumemd.protocol import LONGEST_NAME

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dmtu]*")
_PYTHON_OPTION = re.compile(r"-[^cmWX-]*(?:([cmWX])(.*))?", re.DOTALL)


def is_python(argv: list[str]) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(argv[0])))


def first_word(text: str) -> str:
    """The kernel's name for a process is the start of its title, and so can hold arguments too."""
    return (text.split(None, 1) or [""])[0]


def program_name(argv: list[str], command: str) -> str:
    """A Python script or module, else a title's first word, else `command`, which the kernel cuts short."""
    fallback = first_word(command)
    if is_python(argv):
        return (parse_script(argv) or fallback)[:LONGEST_NAME]
    word = first_word(argv[0])
    if word.startswith(("/", "./", "../")):
        whole = os.path.basename(word)
        word = whole if whole.startswith(fallback) else fallback
    return (word.lstrip("-").removesuffix(":") or fallback)[:LONGEST_NAME]


def parse_script(argv: list[str]) -> str | None:
    """The script's base name or the `-m` module."""
    if not is_python(argv):
        return None
    arguments = iter(argv[1:])
    for argument in arguments:
        if argument == "-":
            return None
        if argument == "--check-hash-based-pycs":
            next(arguments, None)
        elif option := _PYTHON_OPTION.fullmatch(argument):
            letter, value = option.groups()
            if letter and not value:
                value = next(arguments, None)
            if letter == "c":
                return None
            if letter == "m":
                return value or None
        elif not argument.startswith("--"):
            return os.path.basename(argument.rstrip("/")) or None
    return None
