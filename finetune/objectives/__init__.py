"""What a run minimises. Planning reads this table, so it does not import torch."""

from finetune.objectives import cross, faq, in_batch
from finetune.objectives.objective import Objective

# Unless a run names one, it gets the last row that suits it.
OBJECTIVES: dict[str, Objective] = {"in-batch": in_batch.OBJECTIVE, "cross": cross.OBJECTIVE, "faq": faq.OBJECTIVE}
