"""`polyenc evaluate`: several models on the same candidates, on any number of ranks."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from finetune.data.candidates import read_pool
from finetune.data.evaluation_set import EvaluationSet, read_evaluation_set
from finetune.data.example_set import ExampleSet
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.data.splitting import cached_counts, cached_validation
from finetune.evaluation.baselines import baseline_metrics
from finetune.evaluation.mistakes import Mistake, mistake_in, write_mistakes
from finetune.evaluation.report import Outcomes, mean_metrics, write_ranking
from finetune.evaluation.reranking import reranked
from finetune.evaluation.scoring import SEEN_ALL_ROWS, ModelScorer, saved_scores
from finetune.formats import HELD_OUT_SCORES, has_seen_held_out
from finetune.model.head_config import InferencePrecision
from finetune.model.prompts import NO_GIVEN_PROMPTS, GivenPrompts
from finetune.search.ranker import DEFAULT_RERANK_TOP
from finetune.sources import load_model, open_source
from finetune.sources.source import StoredModel
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import Json, replacing
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import RUN


def _run_of(model: str) -> RunFolder:
    folder = next((path for path in (Path(model), Path(model).parent) if RUN.is_at(path)), None)
    if folder is None:
        raise UserError(f"{model} is no run, so it has no validation set of its own. Give a task file with --data.")
    return RunFolder(folder)


def _validation_set(model: str, options: TaskOptions) -> EvaluationSet:
    run = _run_of(model)
    if run.description()["kind"] == "pretrain":
        raise UserError(f"{model} is pre-trained, so it has no task of its own. Give a task file with --data.")
    settings, has_seen = run.description()["settings"], has_seen_held_out(open_source(model).description)
    if has_seen and (options.candidates or options.candidate_count):
        raise UserError(
            f"{model} has trained on all its rows, so they cannot test it against other candidates. "
            "Give new questions with --data, or leave out --candidates and candidate_count."
        )
    if cached_counts(run.cache):
        examples = cached_validation(run.cache)
    elif run.held_out.exists() and "--candidates" not in run.description()["inputs"] and not has_seen:
        examples = ExampleSet.of(read_examples(str(run.held_out), TaskOptions()))
        if settings.get("all_answers") and not options.candidates:
            raise UserError(f"{run.cache} is gone, and with it the answers to rank. Give them with --candidates.")
    else:
        raise UserError(f"{run.path} no longer holds its validation set. Give the task file with --data.")
    if options.candidates:
        examples = ExampleSet.of(map(examples.example, range(len(examples))), *read_pool(options))
        return EvaluationSet(examples, options.candidate_count)
    if has_seen:
        log(f"{model}: {SEEN_ALL_ROWS}")
    count = options.candidate_count or settings["candidate_count"]
    return EvaluationSet(examples, count, settings["valid_examples"] if has_seen else None)


def _evaluation_set(models: list[str], data: str | None, options: TaskOptions) -> EvaluationSet:
    for source in (sources := list(map(open_source, models))):
        source.check()
    matching = [source for source in sources if source.answers.matches_questions]
    if data:
        task = read_evaluation_set(data, options, with_questions=bool(matching))
        if not options.candidates and any(source.design for source in matching):
            log("Only the answers' own texts are matched. To measure what `rank` does, give the FAQ as --candidates.")
    else:
        if unused := sorted(options.model_fields_set - {"candidates", "candidate_count"}):
            raise UserError(
                f"{options.spelling(unused[0])} says how to read --data, which is missing. Give both, or neither."
            )
        task, *others = (_validation_set(model, options) for model in models)
        for model, other in zip(models[1:], others, strict=True):
            if not other.examples.equals(task.examples) or not np.array_equal(other.rows, task.rows):
                raise UserError(f"{model} has another validation set than {models[0]}. Give one for all with --data.")
    task.check(data or f"the validation set of {models[0]}")
    return task


def _warn_of_cuts(stored: StoredModel, name: str, examples: ExampleSet) -> None:
    cut = examples.candidate_texts[: 0 if stored.answers.passages else None]
    tokens = stored.tokenize(examples.all_texts())
    stored.model.text_format.warn_of_cuts(f"the evaluation of {name}", tokens, cut, examples.contexts)


def _join(parts: list[str], out: Path) -> None:
    with replacing(out) as tmp_path, tmp_path.open("wb") as file:
        for part in parts:
            with Path(part).open("rb") as lines:
                shutil.copyfileobj(lines, file)


@contextmanager
def _joined_over_ranks(out: Path, ranks: Ranks) -> Iterator[IO[bytes]]:
    """A file for this rank's lines. Those of all ranks end up in `out`."""
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=out.parent, prefix=f".{out.name}.") as lines:
            yield lines
            lines.flush()
            ranks.on_first(partial(_join, ranks.gather(lines.name), out))


def evaluate(
    models: list[str],
    data: str | None,
    options: TaskOptions,
    ranks: Ranks,
    rankings: Path | None,
    precision: InferencePrecision = "auto",
    prompts: GivenPrompts = NO_GIVEN_PROMPTS,
    mistakes: Path | None = None,
    rerank: str | None = None,
    rerank_top: int = DEFAULT_RERANK_TOP,
) -> tuple[list[Json], Json]:
    """Each model's metrics, and the baselines'. `rankings` gets a line for each model and example."""
    task = replace(ranks.on_first(partial(_evaluation_set, models, data, options)), ranks=ranks)
    second = load_model(rerank, ranks.device, precision) if rerank else None
    wrong = list[Mistake]()

    def measured(name: str) -> Json:
        scorer = ModelScorer(stored := load_model(name, ranks.device, precision, prompts=prompts))
        if not data and has_seen_held_out(open_source(name).description):
            if second:
                raise UserError(f"{name} has trained on all its rows, so --rerank needs new questions. Give --data.")
            scored = saved_scores(_run_of(name).path / HELD_OUT_SCORES, task)
        else:
            scored = scorer.neural(task)
            if ranks.is_first:
                _warn_of_cuts(stored, name, task.examples)
        last = second or stored
        whole, reordered = Outcomes(task, stored.answers.calibration), Outcomes(task, last.answers.calibration)
        neural = Outcomes(task)
        with ProgressBar(name, len(task.local_rows), visible=ranks.is_first) as bar:
            for example in scorer.with_lexical(map(neural.add, scored) if stored.answers.lexicon else scored, task):
                whole.add(example)
                if second:
                    example = reordered.add(reranked(example, scorer, second, task, rerank_top))
                if lines:
                    write_ranking(lines, name, task.examples, example)
                if mistakes and (mistake := mistake_in(example, task.examples, name, last.answers.calibration)):
                    wrong.append(mistake)
                bar.advance()
        found = whole.metrics(name)
        if stored.answers.lexicon:
            found["neural"] = mean_metrics(neural.gathered(), task)
        if second:
            found["reranked"] = reordered.metrics(f"{name}, reranked by {rerank}")
        return found

    with _joined_over_ranks(rankings, ranks) if rankings else nullcontext() as lines:
        results = list(map(measured, models))
    if mistakes:
        ranks.on_first(partial(write_mistakes, [row for part in ranks.gather(wrong) for row in part], mistakes))
    return results, baseline_metrics(task)
