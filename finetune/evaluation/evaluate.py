"""`polyenc evaluate`: several models on the same candidates, on any number of ranks."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from finetune.data.candidates import read_pool
from finetune.data.evaluation_files import read_evaluation_set
from finetune.data.evaluation_set import EvaluationSet
from finetune.data.example_set import ExampleSet
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.data.splitting import cached_counts, open_cached
from finetune.evaluation.answers import Scores, answer_scores, saved_scores
from finetune.evaluation.baselines import baseline_figures
from finetune.evaluation.mistakes import Mistakes, write_mistakes
from finetune.evaluation.report import model_figures, write_ranking
from finetune.faq import SEEN_ALL_ROWS, has_seen_held_out
from finetune.formats import RANKER, ranker_kind
from finetune.model.answer_config import read_answer_config
from finetune.model.cuts import warn_of_cuts
from finetune.model.head_config import InferencePrecision
from finetune.model.prompts import OWN_PROMPTS, GivenPrompts
from finetune.sources.fine_tuned import StoredModel, load_model, locate_ranker
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import Json, replacing
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import RUN
from pretrain.model.locating import locate_model


def _run_of(model: str) -> RunFolder:
    folder = next((path for path in (Path(model), Path(model).parent) if RUN.is_at(path)), None)
    if folder is None:
        raise UserError(f"{model} is no run, so it has no validation set of its own. Give a task file with --data.")
    return RunFolder(folder)


def _has_seen_own_validation(model: str) -> bool:
    return has_seen_held_out(RANKER.read(locate_model(model)))


def _own_validation(model: str, options: TaskOptions) -> EvaluationSet:
    run = _run_of(model)
    if run.description()["kind"] == "pretrain":
        raise UserError(f"{model} is pre-trained, so it has no task of its own. Give a task file with --data.")
    settings, has_seen = run.description()["settings"], _has_seen_own_validation(model)
    if has_seen and (options.candidates or options.candidate_count):
        raise UserError(
            f"{model} has trained on all its rows, so they cannot test it against other candidates. "
            "Give new questions with --data, or leave out --candidates and candidate_count."
        )
    if cached_counts(run.cache):
        examples = open_cached(run.cache, "valid")[0]
    elif run.held_out.exists() and "--candidates" not in run.description()["inputs"] and not has_seen:
        examples = ExampleSet.of(read_examples(str(run.held_out), TaskOptions()))
        if settings.get("all_answers") and not options.candidates:
            raise UserError(f"{run.cache} is gone, and with it the answers to rank. Give them with --candidates.")
    else:
        raise UserError(f"{run.path} no longer holds its validation set. Give the task file with --data.")
    if options.candidates:
        examples = ExampleSet.of(map(examples.example, range(len(examples))), read_pool(options))
        return EvaluationSet(examples, options.candidate_count)
    if has_seen:
        log(f"{model}: {SEEN_ALL_ROWS}")
    count = options.candidate_count or settings["candidate_count"]
    return EvaluationSet(examples, count, settings["valid_examples"] if has_seen else None)


def _evaluation_set(models: list[str], data: str | None, options: TaskOptions) -> EvaluationSet:
    matching = [model for model in models if read_answer_config(locate_ranker(model)[0]).matches_questions]
    if data:
        task = read_evaluation_set(data, options, with_questions=bool(matching))
        if not options.candidates and any(ranker_kind(own).is_at(own) for own in map(locate_model, matching)):
            log("Only the answers' own texts are matched. To measure what `rank` does, give the sheet as --candidates.")
    else:
        if unused := sorted(options.model_fields_set - {"candidates", "candidate_count"}):
            raise UserError(
                f"{options.spelling(unused[0])} says how to read --data, which is missing. Give both, or neither."
            )
        task, *others = (_own_validation(model, options) for model in models)
        for model, other in zip(models[1:], others, strict=True):
            if not other.examples.equals(task.examples) or not np.array_equal(other.rows, task.rows):
                raise UserError(f"{model} has another validation set than {models[0]}. Give one for all with --data.")
    task.check(data or f"the validation set of {models[0]}")
    return task


def _scores(stored: StoredModel, name: str, task: EvaluationSet) -> Iterator[Scores]:
    examples, tokens = task.examples, stored.tokenize(task.examples.all_texts())
    if task.ranks.is_first:
        candidates = examples.responses.values, examples.negatives.values, examples.pool
        warn_of_cuts(f"the evaluation of {name}", stored.model.text_format, tokens, examples.contexts, *candidates)
    return answer_scores(stored.model, stored.answers, tokens, task)


def _watched(
    scored: Iterable[Scores], name: str, task: EvaluationSet, watchers: list[Callable[[Scores], None]]
) -> Iterator[Scores]:
    with ProgressBar(name, len(task.own_rows), visible=task.ranks.is_first) as bar:
        for example in scored:
            for watch in watchers:
                watch(example)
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
    mistakes: Path | None = None,
) -> tuple[list[Json], Json]:
    """Each model's figures, and the baselines'. `rankings` gets a line for each model and example."""
    task = replace(ranks.on_first(partial(_evaluation_set, models, data, options)), ranks=ranks)
    results, wrong = [], Mistakes(task.examples)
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
            calibration, watchers = stored.answers.calibration, list[Callable[[Scores], None]]()
            if own_lines:
                watchers.append(partial(write_ranking, own_lines, name, task.examples))
            if mistakes:
                watchers.append(partial(wrong.note, name, calibration))
            is_saved = not data and _has_seen_own_validation(name)
            scored = saved_scores(_run_of(name).held_out_scores, task) if is_saved else _scores(stored, name, task)
            results.append(model_figures(name, _watched(scored, name, task, watchers), task, calibration))
        if rankings and own_lines:
            own_lines.flush()
            ranks.on_first(partial(_join, ranks.gather(own_lines.name), rankings))
    if mistakes:
        ranks.on_first(partial(write_mistakes, [one for own in ranks.gather(wrong.found) for one in own], mistakes))
    return results, baseline_figures(task)


def _join(parts: list[str], out: Path) -> None:
    with replacing(out) as aside, aside.open("wb") as file:
        for part in parts:
            with Path(part).open("rb") as lines:
                shutil.copyfileobj(lines, file)
