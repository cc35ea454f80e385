"""The kinds of model that --init and MODEL may name. Planning reads this table, so it does not import torch."""

from pathlib import Path
from typing import Any, get_args

from finetune.formats import SENTENCE_TRANSFORMERS
from finetune.model.head_config import InferencePrecision
from finetune.model.prompts import NO_GIVEN_PROMPTS, GivenPrompts
from finetune.sources.fine_tuned import FineTuned, Onnx
from finetune.sources.hugging_face import HuggingFace
from finetune.sources.reranker import Reranker
from finetune.sources.sentence_transformer import SentenceTransformer
from finetune.sources.source import Source, StoredModel
from polyenc_core.console import warn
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
    if row := next((row for row in reversed(SOURCES.values()) if row.recognises(folder)), None):
        return row(folder, str(model))
    raise UserError(
        f"{model} is not a finished fine-tuned model, and has no config.json of a Hugging Face model. Check the path, "
        "or finish the command that writes it. A ParlAI model needs `polyenc import-parlai` first."
    )


def load_model(
    name: str | Path,
    device: Any = None,
    precision: InferencePrecision = "auto",
    cpu_kernels: bool = True,
    prompts: GivenPrompts = NO_GIVEN_PROMPTS,
) -> StoredModel:
    """To rank with."""
    import torch

    from pretrain.devices import choose_device

    if precision not in get_args(InferencePrecision):
        raise UserError(f"There is no precision {precision!r} for ranking. Choose auto or fp32.")
    target, source = choose_device(device), open_source(name)
    if source.design and prompts.over(source.parts.prompts) != source.parts.prompts:
        warn(f"{name} is fine-tuned, so it keeps the prompts that it was trained with, and not the given ones.")
    # The caller's random numbers must not depend on whether a model was loaded.
    with torch.random.fork_rng([]):
        model, identity = source.load_ranker(prompts)
    return StoredModel(model.for_inference(target, precision, cpu_kernels), source.tokenizer, identity, source.answers)
