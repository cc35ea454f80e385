"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind

# Version 1 would rank without the prompts, modules and unit vectors that a `design` can now hold.
RANKER = FolderKind("polyenc-ranker", "polyenc.json", "fine-tuned model", version=2)
# Version 2 has a vector for each token.
INDEX = FolderKind("polyenc-index", "index.json", "candidate index", version=2)
