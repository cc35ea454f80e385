"""Putting rows in order by times as people write them, where 03/04/2024 can be either of two days."""

import datetime
import email.utils
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress

# Seconds, if the day comes first and if the month does. None where that reading is impossible.
Readings = Sequence[float | None]
_MONTHS = {name: number for number, name in enumerate(re.findall("...", "janfebmaraprmayjunjulaugsepoctnovdec"), 1)}
_WRITTEN = re.compile(
    r"(?i)(?:(\w{1,9})[-/., ]+(\w{1,9})[-/., ]+(\d{1,4})[.,]?)?\s*(?:(?<!\d)(\d\d?):(\d\d)(?::(\d\d))?\s*([ap]m)?)?"
)


def _seconds(year: int, month: int, day: int, clock: int) -> float | None:
    with suppress(ValueError, OverflowError):
        return datetime.date(year + 2000 * (year < 100), month, day).toordinal() * 86_400 + clock
    return None


def _written(time: str) -> Readings:
    match = _WRITTEN.fullmatch(time[:60])
    if not match or not match[1]:  # A time of day alone says nothing of a talk that passes midnight.
        return None, None
    first, second, third, hour, minute, seconds, half = match.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.lower() == "pm")
    clock = 3600 * hours + 60 * int(minute) + int(seconds)
    a, b, c = (int(part) if part.isdecimal() else _MONTHS.get(part[:3].lower(), 0) for part in (first, second, third))
    if a > 999:
        return [_seconds(a, b, c, clock)] * 2
    day_first, month_first = _seconds(c, b, a, clock), _seconds(c, a, b, clock)
    return day_first if first.isdecimal() else month_first, month_first if second.isdecimal() else day_first


def read_time(time: str) -> Readings:
    time = time.strip()
    with suppress(ValueError):
        return [seconds if math.isfinite(seconds := float(time)) else None] * 2
    with suppress(ValueError, OverflowError):
        moment = datetime.datetime.fromisoformat(time)
        return [moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()] * 2
    if re.match(r"[A-Z][a-z]{2},? \w{1,3} \w{1,3} .*:", time):  # As Twitter and e-mail write it.
        with suppress(ValueError, OverflowError):
            moment = email.utils.parsedate_to_datetime(re.sub(r"([+-]\d{4}) (\d{4})$", r"\2 \1", time))
            return [moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()] * 2
    return _written(time)


def direction(times: Sequence[Readings]) -> int:
    """1 if the known times only rise, however they are read, -1 if they only fall, and otherwise 0."""
    signs = set()
    for reading in zip(*times, strict=True):
        known = [time for time in reading if time is not None]
        if len(known) == sum(set(time) != {None} for time in times):
            signs |= {1 if after > before else -1 for before, after in itertools.pairwise(known) if after != before}
    return signs.pop() if len(signs) == 1 else 0


def time_order(times: Sequence[Readings], newest_first: bool = False) -> list[int] | None:
    """The rows' numbers, earliest first, or None if the readings disagree.

    Rows with tied or missing times follow the direction of the others, or else that of the whole file.
    """
    given = list(range(len(times)))[:: direction(times) or (-1 if newest_first else 1)]
    orders = [sorted(given, key=reading.__getitem__) for reading in zip(*times, strict=True) if None not in reading]
    if not orders or given in orders:
        return given
    return orders[0] if orders[0] == orders[-1] else None
