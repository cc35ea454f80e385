"""The objectives of pre-training. Nothing here imports torch, since planning reads the tables."""

from collections.abc import Collection

from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from pretrain.objectives.contrastive import CONTRASTIVE
from pretrain.objectives.mlm import MLM
from pretrain.objectives.next_utterance import NEXT_UTTERANCE

OBJECTIVES = {"mlm": MLM, "next": NEXT_UTTERANCE, "contrastive": CONTRASTIVE}
# The objectives that each step trains, in a cycle. The key `objectives` names a mixture, or else one objective.
MIXTURES = {"alternate": [["mlm"], ["next"]], "joint": [["mlm", "next"]], "contrastive": [["mlm", "contrastive"]]}


def cycle_of(key: str) -> list[list[str]]:
    return MIXTURES.get(key, [[key]])


def trained_by(key: str) -> list[str]:
    return list(dict.fromkeys(name for step in cycle_of(key) for name in step))


def splits_pairs(key: str) -> bool:
    """Whether the encoder reads a pair's input and its label as two texts."""
    return any(OBJECTIVES[name].in_batch for name in trained_by(key))


def in_every_pass(key: str, heads: Collection[str]) -> list[str]:
    """The trained objectives, and those of the heads that they leave unused, since ZeRO needs every head to run."""
    trained = trained_by(key)
    used = {head for name in trained if (head := OBJECTIVES[name].head)}
    if missing := used.difference(heads):
        fitting = [
            other
            for other in OBJECTIVES | MIXTURES
            if all(OBJECTIVES[name].head in (None, *heads) for name in trained_by(other))
        ]
        raise UserError(
            f"objectives={key} needs a {min(missing)} head, which this encoder lacks. "
            f"Choose one of {', '.join(fitting)}."
        )
    return [name for name in OBJECTIVES if name in trained or (name in heads and name not in used)]


def was_contrastive(description: Json) -> bool:
    """Of an exported model. Earlier releases recorded only the objectives."""
    objectives = description.get("settings", {}).get("objectives")
    return bool(description.get("contrastive", objectives in MIXTURES and splits_pairs(objectives)))
