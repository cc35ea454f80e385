"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind

# Version 1 would export a fine-tuning run without its prompts and modules.
RUN = FolderKind("polyenc-run", "run.json", "run", version=2)
CHECKPOINT = FolderKind("polyenc-checkpoint", "checkpoint.json", "checkpoint")
ENCODER = FolderKind("polyenc-encoder", "polyenc.json", "pre-trained model")
