"""Noticing that a task is a sheet of questions and answers, and the settings that follow from it."""

from finetune.config import FEW_EXAMPLES, FinetuneConfig
from finetune.data.shape import TaskShape
from finetune.model.answer_config import read_answer_config
from finetune.starting_point import StartingPoint
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.engine.recipes import Values

SEEN_ALL_ROWS = (
    "The model has trained on all rows. These figures are from before the held-out ones joined, and without them "
    "among the stored questions."
)
# Whoever gives one of these has another kind of model in mind.
_OTHER_MODELS = ("arch", "codes", "code_kind", "code_range", "token_width", "augment")
_FAQ_TRAINING: Values = {"faq": True, "schedule": "wsd", "valid_examples": 1000}
_FAQ_MODEL: Values = {"arch": "bi", "shared_tower": True, "normalize": True}


def implied_values(given: FinetuneConfig, start: StartingPoint, shape: TaskShape) -> Values:
    """The kind of model that the data and `--init` call for, where the command leaves that open."""
    asked = given.model_dump(exclude_unset=True)
    if given.faq:
        return _FAQ_TRAINING | _FAQ_MODEL
    if "faq" in asked or any(asked.get(key) for key in _OTHER_MODELS) or not asked.get("shared_tower", True):
        return {}
    is_faq = shape.is_sheet and (shape.shares_answers or shape.examples < FEW_EXAMPLES)
    if start.fine_tuned:
        return _FAQ_TRAINING if is_faq and read_answer_config(start.folder).matches_questions else {}
    if start.parts.classifier and asked.get("keep_head", True):
        return {"arch": "cross"}
    return _FAQ_TRAINING | _FAQ_MODEL if is_faq else {}


def check_faq(config: FinetuneConfig, shape: TaskShape) -> None:
    if not config.faq:
        if key := next((key for key in ("all_rows_from", "token_dropout") if getattr(config, key)), None):
            raise UserError(f"{key} is for a sheet of questions and answers, with faq=true. Leave it out.")
        return
    if config.arch != "bi" or not config.shared_tower:
        raise UserError("faq=true trains a bi-encoder with one tower. Leave out --arch and shared_tower, or faq.")
    if not shape.is_sheet:
        cause = "supplies wrong answers" if shape.has_one_turn else "has contexts of several turns"
        raise UserError(f"faq=true needs one question in each row, and {config.train} {cause}. Set faq=false.")
    if config.global_batch_size < 2:
        raise UserError("A batch of one question has no negatives to learn from. Raise --global-batch-size.")


def has_seen_held_out(model: Json) -> bool:
    """From a model's polyenc.json."""
    first = model["settings"].get("all_rows_from")
    return first is not None and model["step"] > first
