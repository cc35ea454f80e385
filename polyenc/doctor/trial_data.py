"""Made-up text for `polyenc doctor --train`. Word frequencies follow Zipf's law, and turn lengths are log-normal."""

import json
from pathlib import Path

import numpy as np

from polyenc_core.storage import write_text

_WORDS = 40_000
_LETTERS = list("abcdefghijklmnopqrstuvwxyz")


def write_conversations(path: Path, count: int) -> None:
    """About 30 words a turn, and 5 turns a conversation."""
    random = np.random.default_rng(0)
    vocabulary = np.array(["".join(word) for word in random.choice(_LETTERS, (_WORDS, 5)).tolist()], object)
    turns = random.integers(2, 9, count)
    lengths = random.lognormal(2.9, 1.0, turns.sum()).astype(int) + 1
    words = vocabulary[(_WORDS ** random.random(lengths.sum())).astype(int)]
    texts = np.array([" ".join(text) for text in np.split(words, lengths.cumsum()[:-1])], object)
    conversations = np.split(texts, turns.cumsum()[:-1])
    write_text(path, "".join(json.dumps({"turns": list(turns)}) + "\n" for turns in conversations))


def first_exchanges(conversations: Path, count: int) -> list[tuple[str, str]]:
    """The first two turns of each conversation, as a context and its response."""
    lines = conversations.read_text().splitlines()[:count]
    return [(turns[0], turns[1]) for turns in (json.loads(line)["turns"] for line in lines)]
