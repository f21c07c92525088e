"""Turns the daemon's JSON back into the model's records. Pydantic could, but would double the start-up."""

import dataclasses
from collections.abc import Callable
from types import UnionType
from typing import Any, Union, get_args, get_origin


def decoder(kind: Any) -> Callable[[Any], Any]:
    """A field that the JSON leaves out becomes None, and one that the model lacks is passed over."""
    origin = get_origin(kind)
    if origin in (Union, UnionType):
        known = decoder(get_args(kind)[0])
        return lambda value: None if value is None else known(value)
    if origin in (tuple, list):
        item = decoder(get_args(kind)[0])
        return lambda values: origin(map(item, values))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [(field.name, decoder(field.type)) for field in dataclasses.fields(kind)]
        return lambda record: kind(**{name: decode(record.get(name)) for name, decode in fields})
    return _required


def _required(value: Any) -> Any:
    if value is None:
        raise ValueError("a field is missing")
    return value
