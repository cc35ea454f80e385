"""Telling a text's encoding from its bytes."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from polyenc_core.console import warn
from polyenc_core.errors import UserError

_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def wide_encoding(head: bytes) -> str | None:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(marks):
            return encoding
    # Without a mark, the zero bytes of spaces, digits and Latin letters fall on one side of each pair.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 32, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def looks_like_utf8(sample: bytes) -> bool:
    """True also where a few bytes are damaged, or the sample ends inside a character."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _looks_korean(sample: bytes) -> bool:
    foreign = _NOT_ASCII.findall(codecs.getincrementaldecoder("cp949")("replace").decode(sample))
    # Other encodings also decode as CP949, but into Hanja and syllables too rare for the older EUC-KR.
    common = sum("가" <= char <= "힣" and len(char.encode("euc_kr")) == 2 for char in foreign)
    return common > 0.8 * len(foreign)


def legacy_encoding(sample: bytes, path: Path) -> str:
    """The encoding of a sample that is not UTF-8."""
    if _looks_korean(sample):
        return "cp949"
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(map(len, runs)) <= 2 * len(runs):  # Accents come in ones and twos among ASCII letters.
        return "latin-1" if re.search(rb"[\x81\x8d\x8f\x90\x9d]", sample) else "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(sample.rpartition(b"\n")[0] or sample).best()
    if guess is None:
        raise UserError(f"{path} is not text in any encoding that can be detected. If it is text, save it as UTF-8.")
    warn(f"{path} is not UTF-8, and is read as {guess.encoding}. If that is wrong, save it as UTF-8.")
    return guess.encoding


def decode_line(raw: bytes, legacy: str | None) -> str:
    if legacy in ("cp1252", "latin-1"):
        # One stray byte must not garble the UTF-8 lines around it. Latin text is never valid UTF-8 by chance.
        for encoding in ("utf-8", "cp1252"):
            with suppress(UnicodeDecodeError):
                return raw.decode(encoding)
        return raw.decode("latin-1")
    return raw.decode(legacy or "utf-8")
