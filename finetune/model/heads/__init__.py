"""The heads: how the outputs of towers become a score. Planning reads this table, so it does not import torch."""

from finetune.model.heads import bi, cross, late, poly, turns
from finetune.model.heads.head import Head

HEADS: dict[str, Head] = {"turns": turns.HEAD, "bi": bi.HEAD, "poly": poly.HEAD, "late": late.HEAD, "cross": cross.HEAD}
