"""Moments as people type them."""

import re
from datetime import datetime

from gpumemd.quantities import parse_duration

_DATE_AND_TIME = re.compile(
    r"""
    (?P<year>\d{4}) (?: [-/.] (?P<month>\d\d?) (?: [-/.] (?P<day>\d\d?) )? | (?P<mm>\d\d) (?P<dd>\d\d) )
    (?: [t_ -]? (?P<hour>\d\d|\d(?=:))
        (?: :? (?P<minute>\d\d) (?: :? (?P<second>\d\d) (?P<part>[.,]\d+)? )? )?
        # An unescaped "+" in a query arrives as a space.
        (?: [ ]? (?P<utc>z|utc|gmt) | [ ]? (?P<sign>[-+ ]) (?P<offset>\d\d (?: :?\d\d)?) )?
    )?
    """,
    re.VERBOSE | re.ASCII,
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(\d{4}|\d{8}|\d{10})?")  # No Unix time of our age has such a length.


def parse_moment(text: str, now: float) -> float:
    """Unix seconds, from those, a date that begins with its year, or an age. Raises ValueError."""
    text = text.strip().lower()
    if re.fullmatch(r"\d+\.?\d*", text) and not _COMPACT_DATE.fullmatch(text):
        return float(text) / 1000 if re.fullmatch(r"\d{13}", text) else float(text)  # As Grafana writes it.
    if match := _DATE_AND_TIME.fullmatch(f"{text}-01" if re.fullmatch(r"\d{4}", text) else text):
        return _of_date(match)
    if text == "now":
        return now
    age = text.removeprefix("now").removeprefix("-").removesuffix("ago").strip()
    if not age[-1:].isalpha():
        raise ValueError(text)
    return now - parse_duration(age)


def _of_date(match: re.Match[str]) -> float:
    month, day = match["month"] or match["mm"], match["day"] or match["dd"] or "1"
    clock = ":".join(f"{match[name] or 0:0>2}" for name in ("hour", "minute", "second"))
    zone = "+00:00" if match["utc"] else ""
    if offset := match["offset"]:
        zone = f"{match['sign'].strip() or '+'}{offset[:2]}:{offset[2:].lstrip(':') or '00'}"
    whole = datetime.fromisoformat(f"{match['year']}-{month:0>2}-{day:0>2}T{clock}{zone}")
    return whole.timestamp() + float((match["part"] or "0").replace(",", "."))
