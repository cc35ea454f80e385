"""The encoding of a text whose user has named none."""

import functools
from pathlib import Path

from polyenc_core.console import warn

UTF8 = "utf-8"
# These have a byte order mark, or bytes that nothing else gives.
_CERTAIN = (UTF8, "utf-8-sig", "utf-16", "utf-32")


def guess_encoding(sample: bytes) -> str | None:
    """None if the sample is not text."""
    # UTF-8 needs no guess, even with a few damaged bytes. For one such byte, chardet takes a whole book for KOI8-R.
    text = sample.decode(errors="replace")
    if 2 * (text.count("\ufffd") + text.count("\0")) <= len(text) - len(text.encode("ascii", "ignore")):
        return UTF8
    import chardet

    guess = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)["encoding"]
    return UTF8 if guess == "ascii" else guess


@functools.cache
def announce_guess(path: Path, encoding: str) -> None:
    if encoding not in _CERTAIN:
        warn(
            f"{path} is not UTF-8, and is read as {encoding}, which is a guess. "
            "If that is wrong, give --encoding NAME, or save the file as UTF-8."
        )
