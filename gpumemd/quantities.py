"""Durations and sizes as people type them."""

import re

from gpumemd.units import KIB

_SPELLINGS = {
    1e-6: "us",
    1e-3: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    7 * 86400: "w week weeks",
}
_SECONDS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_BYTES = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), KIB**_power)
    _BYTES[f"{_letter}b"] = 1000**_power

_QUANTITY = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20}) *([a-z]*)"


def parse_duration(text: str) -> float:
    """Seconds, from "20ms", "1.5s" or "1m30s". A bare number is seconds."""
    clean = text.strip().lower()
    parts = re.findall(_QUANTITY, clean)
    if re.fullmatch(_QUANTITY, clean) and not parts[0][1]:
        return float(clean)
    if not parts or re.sub(_QUANTITY, "", clean).strip() or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration, such as 20ms, 1s or 2m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(text: str) -> int:
    """Bytes, from "512MiB", "2G" (binary, like 2Gi) or "2GB" (decimal)."""
    match = re.fullmatch(_QUANTITY, text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 2GiB")
    return int(float(match[1]) * _BYTES[match[2]])
