"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind, Json


def index_name(tar_name: str) -> str:
    """The file that lists a tar's blocks."""
    return f"blocks/{tar_name.removesuffix('.tar')}.json"


def _checksums(manifest: Json) -> Json:
    try:
        checksums = {f"tokenizer/{name}": checksum for name, checksum in manifest["tokenizer"].items()}
        for shard in (*manifest["train"]["shards"], *manifest["valid"]["shards"]):
            checksums[shard["name"]] = [shard["bytes"], shard["sha256"]]
            if "index_sha256" in shard:
                checksums[index_name(shard["name"])] = shard["index_sha256"]
        return checksums
    except (KeyError, TypeError, AttributeError):  # A damaged set can still be overwritten.
        return {}


SHARDS = FolderKind("polyenc-shards", "manifest.json", "shard set", version=2, checksums=_checksums)
TOKENIZER = FolderKind("polyenc-tokenizer", "polyenc.json", "tokenizer")
