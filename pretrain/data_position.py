"""Where a pre-training stands in each shard set. A branch continues every set that an ancestor has read."""

from fractions import Fraction
from functools import partial

from polyenc_core.storage import Json
from pretrain.engine.saving.run_folder import JobPlan
from shards.stream.batches import Cursor, tokens_per_step


def _set_names(inputs: dict[str, str]) -> list[tuple[str, int]]:
    """Each set's fingerprint, and how often it has come before in the list."""
    prints = [value for name, value in inputs.items() if name.startswith("--data")]
    return [(value, prints[:index].count(value)) for index, value in enumerate(prints)]


def _taken_by(name: tuple[str, int], size: int, ancestor: Json) -> Fraction:
    """A set's tokens in one of an ancestor's steps."""
    names, settings = _set_names(ancestor["inputs"]), ancestor["settings"]
    batch, weights = settings["global_batch_tokens"], settings["weights"]
    if name not in names:
        return Fraction(0)
    if weights:
        return Fraction(batch * Fraction(weights[names.index(name)]) / sum(map(Fraction, weights)))
    # Its other sets may be gone, but its epoch tells their size.
    return Fraction(batch * size, round(ancestor["steps_per_epoch"] * batch))


def cursors_of(job: JobPlan, sizes: list[int]) -> list[Cursor]:
    settings, cursors = job.config.defining(), []
    own_tokens = tokens_per_step(settings["global_batch_tokens"], settings["weights"], sizes)
    for number, (name, size, tokens) in enumerate(zip(_set_names(job.inputs), sizes, own_tokens, strict=True)):
        taken_by = partial(_taken_by, name, size)
        offset = job.data_offset(tokens, taken_by)
        if first := next((ancestor for ancestor in job.lineage if taken_by(ancestor)), None):
            cursors.append(Cursor(offset, _set_names(first["inputs"]).index(name), taken_by(first)))
        else:
            cursors.append(Cursor(offset, number, tokens))
    return cursors
