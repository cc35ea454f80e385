"""S3 and its kin, through fsspec. Each store's client finds its keys and its endpoint."""

import hashlib
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from polyenc_core.errors import TransientError, UserError, first_line, is_transient_status
from polyenc_core.retries import retrying
from polyenc_core.urls import is_url, redact, redact_text

T = TypeVar("T")
_WEBDATASET_SCHEMES = ("file", "pipe", "http", "https", "sftp", "ftps", "scp", "ais", "gs", "htgs", "hf")
_CURE = (
    "Check the address, the keys and the endpoint (for S3: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL)."
)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def uses_fsspec(location: str) -> bool:
    return is_url(location) and location.partition(":")[0] not in _WEBDATASET_SCHEMES


def file_system(url: str) -> tuple[Any, str]:
    """With the URL's path there. It is looked up for each use, since a client does not survive a fork."""
    import fsspec

    scheme = url.partition(":")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UserError(f"The scheme of {redact(url)} is unknown. To read from it, write pipe:COMMAND {{}}.") from None
    except ImportError as error:
        cure = "pip install 'polyenc[s3]'" if scheme in ("s3", "s3a") else first_line(error)
        raise UserError(f"{redact(url)} needs a library that is not installed: {cure}") from None
    if is_http(url):
        # A signature covers the URL as it is spelled, ranges count stored bytes, and a cluster may need its proxy.
        options = {"encoded": True, "headers": {"Accept-Encoding": "identity"}, "client_kwargs": {"trust_env": True}}
        return fsspec.filesystem("http", **options), quote(url, safe=string.punctuation)
    system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return system, path


def is_transient(error: BaseException) -> bool:
    """The server's answer decides, if there was one. The clients raise OSError for a 400 as for a 500."""
    if isinstance(status := getattr(error, "status", None), int):
        return is_transient_status(status)
    answer = getattr(error.__cause__ or error, "response", None)
    if isinstance(answer, dict) and (status := answer.get("ResponseMetadata", {}).get("HTTPStatusCode")):
        return is_transient_status(status)
    if isinstance(status := getattr(answer, "status_code", None), int):
        return is_transient_status(status)
    is_setting = any(word in type(error).__name__ for word in ("Credential", "Validation", "Profile"))
    return not is_setting and not isinstance(error, FileNotFoundError | PermissionError | ValueError)


def _problem(url: str, verb: str, error: BaseException) -> UserError:
    if is_http(url):
        error = error.__cause__ or error  # fsspec reports any failure to reach a file as its absence.
    status = getattr(error, "status", None)
    cause = f"the server answered {status}" if isinstance(status, int) else redact_text(first_line(error))
    if isinstance(error, FileNotFoundError) and (":/" in cause or url.endswith(cause)):  # It gives only the path.
        cause = "there is no such file"
    problem = f"Cannot {verb} {redact(url)}: {cause.rstrip('.')}"
    cure = "Check the address, and your right to read it." if is_http(url) else _CURE
    return TransientError(problem) if is_transient(error) else UserError(f"{problem}. {cure}")


def call_store(verb: str, url: str, action: Callable[[Any, str], T], if_absent: Any = ...) -> T:
    """Call `action` with the URL's file system and path. Transient errors are retried."""

    def attempt() -> T:
        system, path = file_system(url)
        try:
            return action(system, path)
        except UserError:
            raise
        except Exception as error:  # Each store raises other kinds.
            if isinstance(error, FileNotFoundError) and if_absent is not ...:
                return if_absent  # type: ignore[no-any-return]
            problem = _problem(url, verb, error)
        # Outside the handler, or the client's EIO would make every refusal look like a transient error.
        raise problem

    return retrying(attempt)


class ObjectStore:
    """The files below one URL."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    def _call(self, verb: str, name: str, action: Callable[[Any, str], T], if_absent: Any = ...) -> T:
        return call_store(verb, f"{self._url}/{name}".rstrip("/"), action, if_absent)

    def sizes(self) -> dict[str, int]:
        """Of the files here and one folder down, by their names below the URL."""

        def listing(system: Any, path: str) -> dict[str, int]:
            found = system.find(path, maxdepth=2, detail=True)
            return {name.removeprefix(f"{path}/"): details["size"] for name, details in found.items()}

        return self._call("list", "", listing, {})

    def read(self, name: str) -> bytes | None:
        return self._call("read", name, lambda system, path: bytes(system.cat_file(path)), None)

    def modified(self, name: str) -> float:
        return self._call("read", name, lambda system, path: float(system.modified(path).timestamp()))

    def sha256(self, name: str) -> str:
        def digest(system: Any, path: str) -> str:
            with system.open(path) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return self._call("read", name, digest)

    def rename(self, name: str, new_name: str) -> None:
        self._call("rename", name, lambda system, path: system.mv(path, path.removesuffix(name) + new_name))

    def write(self, name: str, content: bytes) -> None:
        self._call("write", name, lambda system, path: system.pipe_file(path, content))

    def upload(self, file: Path, name: str) -> None:
        self._call("write", name, lambda system, path: system.put_file(str(file), path))

    def remove(self, name: str) -> None:
        self._call("remove", name, lambda system, path: system.rm_file(path), None)
