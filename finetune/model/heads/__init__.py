"""The heads: how the outputs of towers become a score. Planning reads this table, so it does not import torch."""

from finetune.model.heads.head import Head
from polyenc_core.errors import UserError

HEADS: dict[str, Head] = {"bi": bi.HEAD, "poly": poly.HEAD, "late": late.HEAD, "cross": cross.HEAD}


def head_named(name: str) -> Head:
    if name not in HEADS:
        raise UserError(f"There is no head '{name}', only {', '.join(HEADS)}. Upgrade polyenc, or add it to HEADS.")
    return HEADS[name]
