"""The demo's promises, checked on the folder that it wrote."""

import json
import subprocess
from pathlib import Path

from polyenc_core.processes import polyenc_command
from pretrain.engine.saving.run_folder import RunFolder, read_log

demo = Path("polyenc-demo")
first, *_, last = read_log(RunFolder(demo / "pretrain").validation)
assert last["mlm_loss"] < first["mlm_loss"] - 1.5, (first, last)
command = polyenc_command(["evaluate", str(demo / "ranker"), "--data", str(demo / "held-out.jsonl"), "--json"])
figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
bm25 = figures["baselines"]["bm25"]["recall@1"]
# It leads the best variant of BM25 by about 14 points, and another processor's rounding makes another run.
assert figures["recall@1"] > bm25 + 0.1, figures
print(f"The demo's R@1 of 20 is {figures['recall@1']:.1%}, and BM25's {bm25:.1%}.")
