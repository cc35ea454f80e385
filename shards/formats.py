"""The stored folders that this package writes or reads."""

from polyenc_core.storage import FolderKind

SHARDS = FolderKind("polyenc-shards", "manifest.json", "shard set")
TOKENIZER = FolderKind("polyenc-tokenizer", "polyenc.json", "tokenizer")
# The training engine writes runs. They are known here because `shard --tokenizer` takes one.
# Version 1 would export a fine-tuning run without its prompts and modules.
RUN = FolderKind("polyenc-run", "run.json", "run", version=2)
