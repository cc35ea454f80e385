"""The plan of a build. It follows from the inputs and settings alone, never from the cores or tasks at work."""

import dataclasses
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Self

from polyenc_core.console import ProgressBar, log, warn
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import (
    HASHED_AT_ONCE,
    change_stamp,
    content_fingerprint,
    fingerprint,
    sampled_fingerprint,
)
from polyenc_core.settings import differences
from polyenc_core.storage import Json
from polyenc_core.urls import HIDDEN, is_url, redact
from shards.config import CorpusOptions
from shards.readers import READERS, detect_format
from shards.text.files.inputs import InputFile, expand_corpus, with_braces_expanded
from shards.text.files.opening import is_compressed
from shards.text.files.remote_files import file_at, location_of
from shards.text.read_stats import ColumnMapping, Item, report_columns

# A bucket is built in memory. Its input is about this large, until there would be more than MAX_BUCKETS.
BUCKET_BYTES = 8 * 2**20
MAX_BUCKETS = 8192
# Small files are scattered together, in parts of about this size.
PART_BYTES = 16 * 2**20
ASSUMED_COMPRESSION = 5
MAX_SOURCES_PER_FORMAT = 16
# Of each source, so many files are checked when the build is planned, and the others when they are read.
CHECKED_FILES = 20


@dataclass(frozen=True)
class Input:
    location: str  # A path, or a URL with its secrets.
    format: str
    bytes: int
    unpacked_bytes: int  # An estimate.
    fingerprint: str = ""
    # The file's `change_stamp` when it was hashed.
    stamp: str | None = None
    source: str = ""

    @property
    def file(self) -> Path:
        return file_at(self.location)

    @property
    def path(self) -> str:
        """As it may be printed or stored."""
        return str(self.file)

    def to_json(self) -> Json:
        fields = dataclasses.asdict(self)
        del fields["location"]
        return {"path": self.path, **fields}

    @classmethod
    def from_json(cls, stored: Json, location: str) -> Self:
        return cls(location, **{key: value for key, value in stored.items() if key != "path"})

    @property
    def is_untouched(self) -> bool:
        return self.stamp is not None and self.stamp == change_stamp(self.file)

    def check_unchanged(self) -> None:
        """A download may still have been running when the plan was made."""
        path = self.file
        if not path.is_file() or not (self.is_untouched or content_fingerprint(path) == self.fingerprint):
            raise UserError(
                f"{path} has changed or gone since the build was planned. "
                "Run the command again; in a staged build, begin with --stage plan."
            )


def _source_name(item: Input) -> str:
    """Files are one source if they have one format, and their paths differ only by numbering."""
    reader, path = READERS[item.format], Path(item.path)
    if reader.spans_files:
        return item.format
    folder = path.parent.parent if re.fullmatch("[A-Z]{2}", path.parent.name) else path.parent  # WikiExtractor's AA, AB
    return item.format + re.sub(r"\d+", "", str(folder / path.name.partition(".")[0] if reader.general else folder))


def survey(names: Sequence[str], options: CorpusOptions) -> list[Input]:
    """Look at the beginning of every input."""
    paths, named = expand_corpus(names, log), set(with_braces_expanded(names))
    mappings: dict[Path, ColumnMapping] = {}
    checked = Counter[str]()
    inputs = []
    with ProgressBar("Looking at files", len(paths)) as bar:
        for path in paths:
            source = InputFile(path, options)
            bar.advance()
            if source.is_empty and named.isdisjoint((str(path), location_of(path))) and len(paths) > 1:
                warn(f"{path} is empty, and is left out.")
                continue
            name, size = detect_format(source), path.stat().st_size
            unpacked = size * (ASSUMED_COMPRESSION if is_compressed(path) or source.container == "parquet" else 1)
            inputs.append(item := Input(location_of(path), name, size, unpacked))
            checked[_source_name(item)] += 1
            if checked[_source_name(item)] <= CHECKED_FILES and (mapping := READERS[name].check(source)):
                mappings[path] = mapping
    report_columns(mappings)
    if not inputs:
        raise UserError(f"All files of {', '.join(map(redact, names))} are empty. Check the path.")
    return inputs


def _without_copies(inputs: Sequence[Input], stored: Sequence[Json]) -> list[Input]:
    planned = {item["path"]: item for item in stored if "path" in item}

    def hashed(item: Input) -> Input:
        if item.path in planned and (before := Input.from_json(planned[item.path], item.location)).is_untouched:
            return dataclasses.replace(item, stamp=before.stamp, fingerprint=before.fingerprint)
        path = item.file
        return dataclasses.replace(item, stamp=change_stamp(path), fingerprint=str(content_fingerprint(path)))

    found: dict[str, Input] = {}
    with ThreadPool(HASHED_AT_ONCE) as pool, ProgressBar("Hashing files", len(inputs)) as bar:
        for item in pool.imap(hashed, inputs):
            bar.advance()
            if found.setdefault(item.fingerprint, item) is not item:
                warn(f"{item.path} is a copy of {found[item.fingerprint].path}, and is left out.")
    return list(found.values())


def _with_sampled_fingerprints(inputs: Sequence[Input], stored: Sequence[Json], stored_at: float) -> Iterator[Input]:
    """An earlier release's hash of samples stands only for a file that has not been touched since it was stored."""
    unmatched = {item["fingerprint"] for item in stored} - {item.fingerprint for item in inputs}
    for item in inputs:
        path = item.file
        if unmatched and (sampled := sampled_fingerprint(path)) and sampled in unmatched:
            if max(path.stat().st_mtime, path.stat().st_ctime) < stored_at:
                unmatched.remove(sampled)
                yield dataclasses.replace(item, fingerprint=sampled, stamp=None)
                continue
            log(f"{path} counts as changed: an earlier polyenc hashed only samples, and it was written or moved since.")
        yield item


def identify(surveyed: Sequence[Input], stored: Sequence[Json] = (), stored_at: float = 0) -> list[Input]:
    """Hash the inputs, and sort them into sources. `stored` are the inputs of an earlier plan or a finished folder."""
    inputs = list(_with_sampled_fingerprints(_without_copies(surveyed, stored), stored, stored_at))
    inputs.sort(key=lambda item: (item.format, item.file.name, item.fingerprint))
    sources: dict[str, dict[str, int]] = defaultdict(dict)
    for item in inputs:
        sources[item.format].setdefault(_source_name(item), len(sources[item.format]))

    def numbered(item: Input) -> str:
        known = sources[item.format]
        return (
            f"{item.format}-{known[_source_name(item)] + 1}"
            if 1 < len(known) <= MAX_SOURCES_PER_FORMAT
            else item.format
        )

    return [dataclasses.replace(item, source=numbered(item)) for item in inputs]


def planned_inputs(stored: Sequence[Json], names: Sequence[str]) -> list[Input]:
    """A stored plan's inputs. Their URLs' secrets are not stored, so each stage takes them from its command."""
    hidden = {item["path"] for item in stored if is_url(item["path"]) and HIDDEN in item["path"]}
    given = {str(file): location_of(file) for file in expand_corpus(list(filter(is_url, names)))} if hidden else {}
    if missing := hidden - given.keys():
        raise UserError(f"Every stage needs the inputs that --stage plan had, and {min(missing)} is not given.")
    return [Input.from_json(item, given.get(item["path"]) or item["path"]) for item in stored]


def describe_inputs(inputs: Sequence[Input]) -> list[Json]:
    """The inputs without their folders, which may move."""
    return [
        {"name": item.file.name, "format": item.format, "bytes": item.bytes, "fingerprint": item.fingerprint}
        for item in inputs
    ]


def changes_between(before: Json, now: Json) -> list[str]:
    """How two descriptions with `inputs` and `settings` differ."""
    old, new = (Counter((item["name"], item["fingerprint"]) for item in side["inputs"]) for side in (before, now))
    gone, added = {name for name, _ in old - new}, {name for name, _ in new - old}
    verbs = {
        name: "has changed" if name in gone & added else "is new" if name in added else "is no longer given"
        for name in gone | added
    }
    return [f"{name} {verb}" for name, verb in sorted(verbs.items())] + differences(before["settings"], now["settings"])


def groups_within(items: Iterable[Item], size: Callable[[Item], int], limit: float) -> Iterator[list[Item]]:
    """Consecutive groups, each as large as fits the limit. A larger item is a group alone."""
    group: list[Item] = []
    total = 0
    for item in items:
        if group and total + size(item) > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group


@dataclass(frozen=True)
class Bucket:
    source: str
    format: str
    number: int


@dataclass(frozen=True)
class Plan:
    inputs: list[Input]
    settings: Json

    @property
    def description(self) -> Json:
        return {"inputs": describe_inputs(self.inputs), "settings": self.settings}

    @cached_property
    def bucket_counts(self) -> dict[str, int]:
        """Powers of two, so that fixing one input seldom moves the records of the others."""
        sizes = Counter[str]()
        for item in self.inputs:
            sizes[item.source] += item.unpacked_bytes
        return {
            name: min(MAX_BUCKETS, 2 ** math.ceil(math.log2(max(1, size / BUCKET_BYTES))))
            for name, size in sizes.items()
        }

    @cached_property
    def buckets(self) -> list[Bucket]:
        formats = {item.source: item.format for item in self.inputs}
        return [
            Bucket(name, formats[name], number) for name, count in self.bucket_counts.items() for number in range(count)
        ]

    @cached_property
    def parts(self) -> dict[str, list[Input]]:
        """The units of scattering, each of one source. A part's name covers all that decides its content."""
        by_source = itertools.groupby(sorted(self.inputs, key=lambda item: item.source), lambda item: item.source)
        return {
            fingerprint([describe_inputs(group), source, self.bucket_counts[source], self.settings]): group
            for source, inputs in by_source
            for group in groups_within(inputs, lambda item: item.unpacked_bytes, PART_BYTES)
        }

    @cached_property
    def name(self) -> str:
        return fingerprint(list(self.parts))
