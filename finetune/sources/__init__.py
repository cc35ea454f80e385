"""The kinds of model that --init and MODEL may name. Planning reads this table, so it does not import torch."""

from pathlib import Path

from finetune.formats import SENTENCE_TRANSFORMERS
from finetune.sources.fine_tuned import FineTuned, Onnx
from finetune.sources.hugging_face import HuggingFace
from finetune.sources.reranker import Reranker
from finetune.sources.sentence_transformer import SentenceTransformer
from finetune.sources.source import Source
from polyenc_core.errors import UserError
from pretrain.model.locating import locate_model

# The last row that recognises a folder opens it, so the particular come after the general.
SOURCES: dict[str, type[Source]] = {
    "hugging-face": HuggingFace,
    "sentence-transformers": SentenceTransformer,
    "reranker": Reranker,
    "fine-tuned": FineTuned,
    "onnx": Onnx,
}


def open_source(model: str | Path) -> Source:
    """`model` is a folder, a run or a Hub id."""
    folder = locate_model(model)
    if SENTENCE_TRANSFORMERS.is_at(folder):
        raise UserError(f"{folder} is an export for sentence-transformers. Give the model that it was made from.")
    return next(row for row in reversed(SOURCES.values()) if row.recognises(folder))(folder, str(model))
