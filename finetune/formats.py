"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind

RANKER = FolderKind("polyenc-ranker", "polyenc.json", "fine-tuned model")
INDEX = FolderKind("polyenc-index", "index.json", "candidate index")
