"""pynvml's releases add and remove names. A missing one fails as a function that the driver lacks does."""

from typing import Any, NoReturn

import pynvml


class Bindings:
    """The functions of pynvml, or of a stand-in for it. One that is missing fails only when it is called."""

    def __init__(self, api: Any) -> None:
        self._api = api

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._api, name, _not_found)
        setattr(self, name, function)
        return function


def defined(name: str) -> Any:
    """One of pynvml's constants or structs."""
    return getattr(pynvml, name) if hasattr(pynvml, name) else _not_found()


def _not_found(*_: object) -> NoReturn:
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
