"""Loading a model of any source, to rank with."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import torch

from finetune.model.head_config import AnswerConfig, InferencePrecision
from finetune.model.prompts import NO_GIVEN_PROMPTS, GivenPrompts
from finetune.model.texts import Tokens
from finetune.model.towers import Model
from finetune.sources import open_source
from polyenc_core.console import warn
from polyenc_core.errors import UserError
from pretrain.devices import choose_device
from shards.tokenizer import TextTokenizer


@dataclass(frozen=True)
class StoredModel:
    model: Model
    tokenizer: TextTokenizer
    # Differs between any two models that could give different vectors.
    fingerprint: str
    answers: AnswerConfig = field(default_factory=AnswerConfig)

    def tokenize(self, texts: Iterable[str]) -> Tokens:
        return self.model.text_format.tokenize(self.tokenizer, texts)


def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    precision: InferencePrecision = "auto",
    cpu_kernels: bool = True,
    prompts: GivenPrompts = NO_GIVEN_PROMPTS,
) -> StoredModel:
    if precision not in get_args(InferencePrecision):
        raise UserError(f"There is no precision {precision!r} for ranking. Choose auto or fp32.")
    target, source = choose_device(device), open_source(name)
    if source.design and prompts.over(source.parts.prompts) != source.parts.prompts:
        warn(f"{name} is fine-tuned, so it keeps the prompts that it was trained with, and not the given ones.")
    # The caller's random numbers must not depend on whether a model was loaded.
    with torch.random.fork_rng([]):
        model, identity = source.load_ranker(prompts)
    return StoredModel(model.for_inference(target, precision, cpu_kernels), source.tokenizer, identity, source.answers)
