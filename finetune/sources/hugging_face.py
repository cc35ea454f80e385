"""A Hugging Face encoder, such as `polyenc pretrain` writes. As it is, it ranks by the cosine of mean vectors."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, normalizers

from finetune.model.head_config import PLAIN_ENCODER, AnswerConfig, HeadConfig
from finetune.model.prompts import NO_PROMPTS, GivenPrompts, Prompts
from finetune.model.texts import TextFormat
from finetune.sources.source import ContrastivePretraining, Source, TrainedParts
from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.storage import Json
from pretrain.formats import ENCODER
from pretrain.model.model_files import (
    TEXT_LENGTH_FILE,
    check_vocabulary,
    describe_weights,
    model_fingerprint,
    read_json,
    trained_length,
    unread_weight_files,
    usable_positions,
)
from pretrain.objectives import was_contrastive
from shards.tokenizer import FILES, TextTokenizer

if TYPE_CHECKING:
    from finetune.model.towers import Model

_DPR_KEYS = ("model_type", "architectures", "projection_dim")


def trained_text_format(folder: Path, tokenizer: TextTokenizer, prompts: Prompts = NO_PROMPTS) -> TextFormat:
    room = trained_length(folder) - tokenizer.special_tokens.single_specials
    limits = (max(1, room - len(prompt)) for prompt in (prompts.context_tokens, prompts.candidate_tokens))
    return TextFormat(tokenizer.special_tokens, *limits, prompts=prompts)


class HuggingFace(Source):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder, name)
        self.description = ENCODER.read(folder) if ENCODER.is_at(folder) else {}
        self._is_dpr = self.encoder.get("model_type") == "dpr"
        self.parts, settings = self.read_parts(), self.description.get("settings", {})
        self._scores_by_cosine = self.parts.normalizes or self.parts.similarity == "cosine"
        self.answers = PLAIN_ENCODER if self._scores_by_cosine else AnswerConfig(True, passages=True)
        if was_contrastive(self.description):
            from_scratch = settings["encoder"] is not None
            self.contrastive = ContrastivePretraining(self.description["tokens"], trained_length(folder), from_scratch)

    @staticmethod
    def recognises(folder: Path) -> bool:
        return (folder / "config.json").exists()

    def read_parts(self) -> TrainedParts:
        return TrainedParts("first" if self._is_dpr else None, unread_files=tuple(unread_weight_files(self.folder)))

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        """sentence-transformers can lower-case texts for a tokenizer that does not."""
        tokenizer = TextTokenizer.open(self.encoder_folder)
        if not read_json(self.folder / TEXT_LENGTH_FILE).get("do_lower_case"):
            return tokenizer
        backend = Tokenizer.from_buffer(tokenizer.files[FILES[0]])
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        # The tokenizer's class would build its usual normalizer again.
        config = {**json.loads(tokenizer.files[FILES[1]]), "tokenizer_class": "PreTrainedTokenizerFast"}
        return TextTokenizer({FILES[0]: backend.to_str().encode(), FILES[1]: json.dumps(config).encode()}, self.folder)

    def arch(self, asked: Json) -> str | None:
        return "turns" if self.matches_texts else None

    def fingerprint(self) -> str:
        return model_fingerprint(self.encoder_folder)

    def _refuse_to_leave_out(self, parts: list[str]) -> None:
        if parts:
            raise UserError(
                f"polyenc cannot rank with {self.name} as it is, since that would leave out {'; '.join(parts)}. Choose "
                f"another model, or train a head on its encoder: polyenc finetune --init {self.name} --train FILE "
                "--out RUN"
            )

    def check(self) -> None:
        lacking = [*self.parts.unsupported, *["its separate encoder for the other side"] * self._is_dpr]
        # Between unit vectors, the Euclidean distance gives the same order as the cosine.
        if self.parts.similarity not in ("cosine", "dot", "dot_product", *["euclidean"] * self.parts.normalizes):
            lacking.append(f"its {self.parts.similarity} similarity")
        self._refuse_to_leave_out(lacking)

    def tower_config(self) -> Any:
        from transformers import BertConfig

        config = super().tower_config()
        if self._is_dpr:  # A DPR encoder is a BERT under other names.
            return BertConfig(**{key: value for key, value in config.to_dict().items() if key not in _DPR_KEYS})
        return config

    def load_towers(self, config: Any) -> tuple[list[Any], list[str]]:
        from transformers import AutoModel

        from pretrain.model.loading import load_encoder

        tower, _, unused = load_encoder(AutoModel, self.encoder_folder, self.name, config=config)
        return [tower], unused

    def head_config(self, prompts: Prompts) -> HeadConfig:
        """Under which it ranks as it is."""
        return HeadConfig.untrained(
            "bi",
            self.parts.reduction or "mean",
            trained_text_format(self.encoder_folder, self.tokenizer, prompts),
            modules=self.parts.modules,
            normalize=self._scores_by_cosine,
            unpooled_tokens=(0, 0) if self.parts.pools_prompt else prompts.unpooled_tokens(self.tokenizer),
        )

    def weight_fingerprints(self) -> list[str]:
        return [self.fingerprint()]

    def load_ranker(self, prompts: GivenPrompts) -> tuple[Model, str]:
        from finetune.model.towers import build_model

        self.check()
        check_vocabulary(self.encoder, self.tokenizer.size, self.name)
        used = Prompts.of(self.tokenizer, *prompts.over(self.parts.prompts))
        config = self.head_config(used)
        if config.longest_text > (positions := usable_positions(self.encoder)):
            raise UserError(f"The prompts leave no room in the {positions} positions of {self.name}. Shorten them.")
        towers, unused = self.load_towers(self.tower_config())
        self._refuse_to_leave_out(describe_weights(unused))
        # Its library ranks without them too: they may be a classifier on its vectors, or another kind of output.
        for part in describe_weights(self.parts.unread_files):
            warn(f"{self.name} ranks without {part}.")
        self.load_head(model := build_model(config, towers))
        # The prompt of contexts is left out, since an index does not depend on it.
        head = {key: value for key, value in config.to_json().items() if key not in ("layout", "unpooled_tokens")}
        texts = [config.text_format.max_candidate_tokens, used.candidate_tokens, used.spaces[1]]
        identity = [self.weight_fingerprints(), self.tokenizer.fingerprint, head, texts, config.unpooled_tokens[1]]
        return model, fingerprint(identity)
