"""What the commonest templates inside a Wikipedia sentence show. Any other leaves a hole."""

import re
from collections.abc import Callable

from shards.readers.articles import HOLE

_UNITS = {
    **{unit: unit for unit in ("km", "m", "cm", "mm", "mi", "ft", "in", "yd", "nmi", "ha", "kg", "g", "lb", "oz", "t")},
    **{unit: unit for unit in ("km/h", "mph", "m/s", "kn", "kW", "MW", "hp", "L", "K", "°C", "°F")},
    "km2": "km²", "m2": "m²", "m3": "m³", "sqmi": "sq mi", "sqft": "sq ft", "acre": "acres", "C": "°C", "F": "°F",
}  # fmt: skip
_NUMBER = r"[-−]?\d[\d,.]*"
# A number or a range, its unit, and perhaps a smaller unit: 12|km, 3|to|5|m or 6|ft|2|in.
_QUANTITY = re.compile(
    rf"({_NUMBER}(?:\|(?:to|and|or|by|x|-|–)\|{_NUMBER})*)\|([^|]+)(?:\|({_NUMBER}\|(?:in|oz))(?:\||$))?"
)
# Footnotes, and editors' remarks.
_NOTE = re.compile(
    r"sfn\w*|efn(-\w+)?|refn?|r|rp|#tag:ref|cn|fact|clarify|dubious|vague|sic|anchor|wh(o|en|ere|ich|y)|dead link"
    r"|(by|according to) whom|.* needed|.*[- ]inline|(better|unreliable|verify) source.*|failed verification"
)


def _quantity(arguments: list[str]) -> str:
    match = _QUANTITY.match("|".join(arguments))
    if not match or match[2] not in _UNITS:
        return HOLE
    amount = re.sub(r"\|[-–]\|", "–", match[1])
    return "|".join(filter(None, (amount, _UNITS[match[2]], match[3]))).replace("|", " ")


def _last(arguments: list[str]) -> str:
    return arguments[-1] if arguments else HOLE


def _first(arguments: list[str]) -> str:
    return arguments[0] if arguments else HOLE


# From a template's unnamed arguments.
_TEMPLATES: dict[str, Callable[[list[str]], str]] = {
    **dict.fromkeys(("convert", "cvt"), _quantity),
    **dict.fromkeys(("lang", "transl", "transliteration", "nowrap", "nobr", "small", "sc", "em", "var"), _last),
    **dict.fromkeys(("nihongo", "abbr", "ill"), _first),
}
_CHARACTERS = {"nbsp": " ", "ndash": "–", "mdash": "—", "snd": " – ", "spaced ndash": " – ", "'": "’", "'s": "’s"}


def template_text(name: str, arguments: Callable[[], list[str]]) -> str:
    """`arguments` is only called where they are shown, since an infobox's cost much."""
    name = name.strip().lower().replace("_", " ")
    if name.startswith("formatnum:"):
        return name.partition(":")[2].strip() or HOLE
    if name in _TEMPLATES:
        return _TEMPLATES[name](arguments()) or HOLE
    return "" if _NOTE.fullmatch(name) else _CHARACTERS.get(name, HOLE)
