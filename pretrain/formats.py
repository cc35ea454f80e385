"""The stored folders that this package writes, and the files of a run."""

from polyenc_core.storage import FolderKind, Json

# Version 1 would export a fine-tuning run without its prompts and modules.
RUN = FolderKind("polyenc-run", "run.json", "run", version=2)
CHECKPOINT = FolderKind("polyenc-checkpoint", "checkpoint.json", "checkpoint")
ENCODER = FolderKind("polyenc-encoder", "polyenc.json", "pre-trained model")

# What a run holds beside its checkpoints, for both kinds of training, since --overwrite replaces either by the other.
# These change while the run trains, so they are known by their names.
RUN_LOGS = (
    "metrics.jsonl",
    "validation.jsonl",
    "valid-scores.npz",
    "tensorboard/events.out.tfevents.*",
    "traces/steps-*.pt.trace.json",
    "traces/start-*/time.jsonl",
    "traces/start-*/stack_*.txt",
    "traces/start-*/rank_*",
)
# run.json has the checksums of these.
RUN_RECORDED = ("blueprint", "config.yaml", "report.json", "valid.jsonl")
# Each of these folders describes itself, in one of these formats.
RUN_SEALED = {"model": ("polyenc-encoder", "polyenc-ranker"), "cache": ("polyenc-examples",)}


def files_of_older_run(description: Json) -> list[str]:
    """Which of `RUN_RECORDED` an earlier release wrote. It kept no record of them."""
    if description["kind"] == "pretrain":
        return ["blueprint", "config.yaml"]
    return [name for name in RUN_RECORDED if name != "valid.jsonl" or "--valid" not in description["inputs"]]
