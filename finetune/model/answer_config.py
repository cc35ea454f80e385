"""How a model's scores become answers. A fine-tuned model's `polyenc.json` stores this as `answers`."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from finetune.formats import RANKER, ranker_kind
from finetune.model.head_config import HeadConfig, damaged
from finetune.search.confidence import Calibration
from finetune.sources.reranker import is_classifier
from pretrain.model.model_files import read_model_config

# Encoders are trained on their cosines times about this.
COSINE_SCALE = 20.0


@dataclass(frozen=True)
class AnswerConfig:
    # Whether an answer is also found by the questions that a sheet stores with it.
    matches_questions: bool = False
    # The model's scores times this are logits.
    logit_scale: float = 1.0
    calibration: Calibration = field(default_factory=Calibration)


PLAIN_ENCODER = AnswerConfig(True, COSINE_SCALE, Calibration(COSINE_SCALE))


def _is_hub_model(folder: Path) -> bool:
    return not ranker_kind(folder).is_at(folder) and (folder / "config.json").exists()


def read_answer_config(folder: Path) -> AnswerConfig:
    """It needs no torch, so that candidates can be read before the model is loaded."""
    if _is_hub_model(folder):
        return AnswerConfig(matches_questions=not is_classifier(read_model_config(folder, str(folder))))
    try:
        config = TypeAdapter(AnswerConfig).validate_python(ranker_kind(folder).read(folder).get("answers", {}))
        numbers = config.logit_scale, config.calibration.sharpness, config.calibration.no_answer_score or 0
        if not all(map(math.isfinite, numbers)) or min(numbers[:2]) <= 0:
            raise ValueError("a number is out of range")
    except ValueError:
        raise damaged(folder, f"the answers in its {RANKER.marker} cannot be read") from None
    return config


def answer_config_for(folder: Path, head_config: HeadConfig) -> AnswerConfig:
    if _is_hub_model(folder) and head_config.normalize:
        return PLAIN_ENCODER
    return read_answer_config(folder)
