"""Telling URLs from paths, and keeping their secrets out of all that is printed or stored."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from polyenc_core.errors import UserError

HIDDEN = "***"
# `Path` turns the two slashes into one. What ends a sentence is no part of the URL.
_URL_IN_TEXT = re.compile(r"""\b[a-z][a-z0-9]+:/\S*[^\s.,:;'")]""")


def is_url(location: str) -> bool:
    return bool(re.match(r"pipe:|[a-z][a-z0-9]+://", location))


def local_path(location: str | Path) -> Path:
    """`Path` alone would make a folder named `file:` or `s3:` of a URL.

    >>> local_path("file:///data/my%20run").as_posix()
    '/data/my run'
    """
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"A path must be a string or a Path, and this is a {type(location).__name__}.")
    if not isinstance(location, str) or not re.match(r"file:/|[a-z][a-z0-9]+://", location):
        return Path(location)
    url = urlsplit(location)
    if url.scheme != "file" or url.netloc not in ("", "localhost"):
        raise UserError(f"{redact(location)} is a URL, and a path on a file system is needed here. Give one.")
    return Path(unquote(url.path))


def redact(argument: str) -> str:
    """An argument without the parts of a URL that may grant access. Anything else stays as it is.

    >>> redact("--data=https://me:secret@example.org/set/{}?signature=secret")
    '--data=https://***@example.org/set/{}?***'
    >>> redact("pipe:curl -H 'Authorization: secret' https://example.org/set/{}")
    'pipe:curl ***'
    """
    argument = re.sub(r"(?s)((?:^|[=,])pipe:)\s*([\w./-]+ )?.*", rf"\1\2{HIDDEN}", argument)
    argument = re.sub(r"(\w://?)[^/?#]*@", rf"\1{HIDDEN}@", argument)
    return re.sub(r"(?s)(\w:/[^?#]*[?#]).+", rf"\1{HIDDEN}", argument)


def redact_text(text: str, arguments: Iterable[str] = ()) -> str:
    """Redact each URL in a message. A `pipe:` command has no clear end, so it must be among the `arguments`."""
    for command in (found for argument in arguments for found in re.findall(r"(?s)(?:^|=)(pipe:.+)", argument)):
        for spelling in (command, str(Path(command)), repr(command)[1:-1]):
            text = text.replace(spelling, redact(command))
    return _URL_IN_TEXT.sub(lambda match: redact(match[0]), text)
