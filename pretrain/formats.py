"""The stored folders that this package writes."""

from polyenc_core.storage import FolderKind

CHECKPOINT = FolderKind("polyenc-checkpoint", "checkpoint.json", "checkpoint")
ENCODER = FolderKind("polyenc-encoder", "polyenc.json", "pre-trained model")
