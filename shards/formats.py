"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind, Json


def _checksums(manifest: Json) -> Json:
    try:
        tars = (shard for split in ("train", "valid") for shard in manifest[split]["shards"])
        tokenizer = {f"tokenizer/{name}": checksum for name, checksum in manifest["tokenizer"].items()}
        return tokenizer | {shard["name"]: [shard["bytes"], shard["sha256"]] for shard in tars}
    except (KeyError, TypeError, AttributeError):  # A damaged set can still be overwritten.
        return {}


SHARDS = FolderKind("polyenc-shards", "manifest.json", "shard set", checksums=_checksums)
TOKENIZER = FolderKind("polyenc-tokenizer", "polyenc.json", "tokenizer")
