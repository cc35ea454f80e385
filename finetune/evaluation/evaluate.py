"""`polyenc evaluate`: several models on the same candidates, on any number of ranks."""

import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from finetune.data import cached_counts, open_cached
from finetune.evaluation.report import baseline_figures, model_figures, write_ranking
from finetune.evaluation.scoring import Scored, model_scores
from finetune.ranking.cuts import warn_of_cuts
from finetune.ranking.head_config import InferencePrecision
from finetune.ranking.prompts import OWN_PROMPTS, GivenPrompts
from finetune.ranking.stored import load_model, locate_ranker
from finetune.tasks import read_examples
from finetune.tasks.candidates import read_pool
from finetune.tasks.evaluation_set import EvaluationSet
from finetune.tasks.example_set import ExampleSet
from finetune.tasks.examples import TaskOptions
from polyenc_core.console import ProgressBar
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import Json, replacing
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.saving.run_folder import RunFolder
from shards.formats import RUN
from shards.text.splits import TEST


def _own_validation(model: str, options: TaskOptions) -> EvaluationSet:
    folder = next((path for path in (Path(model), Path(model).parent) if RUN.is_at(path)), None)
    if folder is None:
        raise UserError(f"{model} is no run, so it has no validation set of its own. Give a task file with --data.")
    run = RunFolder(folder)
    if run.description()["kind"] == "pretrain":
        raise UserError(f"{model} is pre-trained, so it has no task of its own. Give a task file with --data.")
    if cached_counts(run.cache):
        examples = open_cached(run.cache, "valid")[0]
    elif run.held_out.exists() and "--candidates" not in run.description()["inputs"]:
        examples = ExampleSet.of(read_examples(str(run.held_out), TaskOptions()))
    else:
        raise UserError(f"{run.path} no longer holds its validation set. Give the task file with --data.")
    if options.candidates:
        examples = ExampleSet.of(map(examples.example, range(len(examples))), read_pool(options))
        return EvaluationSet(examples, options.candidate_count)
    return EvaluationSet(examples, options.candidate_count or run.description()["settings"]["candidate_count"])


def _evaluation_set(models: list[str], data: str | None, options: TaskOptions) -> EvaluationSet:
    for model in models:
        locate_ranker(model)
    if data:
        task = EvaluationSet(
            ExampleSet.of(read_examples(data, options, TEST), read_pool(options)), options.candidate_count
        )
    else:
        if unused := sorted(options.model_fields_set - {"candidates", "candidate_count"}):
            raise UserError(
                f"{options.spelling(unused[0])} says how to read --data, which is missing. Give both, or neither."
            )
        task, *others = (_own_validation(model, options) for model in models)
        for model, other in zip(models[1:], others, strict=True):
            if not other.examples.equals(task.examples):
                raise UserError(f"{model} has another validation set than {models[0]}. Give one for all with --data.")
    task.check(data or f"the validation set of {models[0]}")
    return task


def _reported(scored: Scored, name: str, task: EvaluationSet, rankings: IO[bytes] | None) -> Scored:
    with ProgressBar(name, len(task.own_rows), visible=task.ranks.is_first) as bar:
        for example in scored:
            if rankings:
                write_ranking(rankings, name, task.examples, *example)
            bar.advance()
            yield example


def evaluate(
    models: list[str],
    data: str | None,
    options: TaskOptions,
    ranks: Ranks,
    rankings: Path | None,
    precision: InferencePrecision = "auto",
    prompts: GivenPrompts = OWN_PROMPTS,
) -> tuple[list[Json], Json]:
    """Each model's figures, and the baselines'. `rankings` gets a line for each model and example."""
    task = replace(ranks.on_first(partial(_evaluation_set, models, data, options)), ranks=ranks)
    results = []
    with ExitStack() as stack:
        own_lines = None
        if rankings:
            stack.enter_context(writing(rankings))
            rankings.parent.mkdir(parents=True, exist_ok=True)
            own_lines = stack.enter_context(
                tempfile.NamedTemporaryFile(dir=rankings.parent, prefix=f".{rankings.name}.")
            )
        for name in models:
            stored = load_model(name, ranks.device, precision, prompts=prompts)
            examples, tokens = task.examples, stored.tokenize(task.examples.all_texts())
            if ranks.is_first:
                candidates = examples.responses.values, examples.negatives.values, examples.pool
                where = f"the evaluation of {name}"
                warn_of_cuts(where, stored.model.text_format, tokens, examples.contexts, *candidates)
            scored = model_scores(stored.model, tokens, task)
            results.append(model_figures(name, _reported(scored, name, task, own_lines), task))
        if rankings and own_lines:
            own_lines.flush()
            ranks.on_first(partial(_join, ranks.gather(own_lines.name), rankings))
    return results, baseline_figures(task)


def _join(parts: list[str], out: Path) -> None:
    with replacing(out) as aside, aside.open("wb") as file:
        for part in parts:
            with Path(part).open("rb") as lines:
                shutil.copyfileobj(lines, file)
