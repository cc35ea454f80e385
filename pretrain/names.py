"""What cards and curves call a run's inputs."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath


def public_name(location: object) -> str:
    """The last part of a path or URL. A card may be published, and the rest may name a person or a host.

    >>> [public_name(name) for name in ("/home/ann/faq.csv", "runs/reddit/model", "https://host/set/{}?key=1")]
    ['faq.csv', 'reddit', 'set']
    """
    text = str(location)
    if text.startswith("pipe:"):
        return "a command's output"
    parts = PurePosixPath(re.sub(r"(?s)^\w+://[^/]*([^?#]*).*", r"\1", text)).parts
    return next((part for part in reversed(parts) if part not in ("model", "{}", "/")), "unnamed")


def curve_names(locations: Sequence[str]) -> list[str]:
    """Distinct, and in letters that every tracker takes.

    >>> curve_names(["a/shards", "b/shards", "c/my (old) set"])
    ['shards', 'shards-2', 'my_old_set']
    """
    names: list[str] = []
    for location in locations:
        name = re.sub(r"[^\w.-]+", "_", public_name(location))
        numbered = (f"{name}-{number}" if number > 1 else name for number in range(1, len(locations) + 1))
        names.append(next(candidate for candidate in numbered if candidate not in names))
    return names


def probe_key(metric: str, name: str, names: Collection[str]) -> str:
    return f"{metric}/{name}" if len(names) > 1 else metric
