"""Pre-train text encoders, fine-tune them to rank candidates, and use the result.

import polyenc
ranker = polyenc.finetune(train="faq.xlsx", out="faq")  # Later: polyenc.Ranker.load("faq")
ranker.score(["hi, do you have pets?"], ["two cats", "it is raining"])
"""

import importlib
from typing import TYPE_CHECKING, Any

from polyenc.shadowing import check_packages

if TYPE_CHECKING:
    from finetune.search.index import Index
    from finetune.search.ranker import Ranker
    from finetune.search.results import Result
    from polyenc.api.functions import evaluate, finetune, pretrain, shard
    from polyenc.candidates import read_candidates
    from polyenc_core.errors import UserError

__version__ = "0.2.0"
__all__ = ["Index", "Ranker", "Result", "UserError", "evaluate", "finetune", "pretrain", "read_candidates", "shard"]

# Imported on first use, since torch takes seconds.
_MODULES = {
    "Index": "finetune.search.index",
    "Ranker": "finetune.search.ranker",
    "Result": "finetune.search.results",
    "UserError": "polyenc_core.errors",
    "read_candidates": "polyenc.candidates",
    **dict.fromkeys(("evaluate", "finetune", "pretrain", "shard"), "polyenc.api.functions"),
}

check_packages()


def __dir__() -> list[str]:
    """For tab completion."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'polyenc' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES[name]), name)
