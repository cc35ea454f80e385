"""A run's examples: read and split once, then memory-mapped from the run's folder by every rank."""

import dataclasses
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune.config import FinetuneConfig
from finetune.data.candidates import read_pool
from finetune.data.evaluation_set import DEFAULT_CANDIDATE_COUNT, EvaluationSet
from finetune.data.example_set import ExampleSet, digest
from finetune.data.examples import MAX_TURNS, Example
from finetune.data.readers import has_validation_split, read_examples
from finetune.data.readers.pairs import write_native
from finetune.data.shape import TaskShape
from finetune.data.sheets import read_pool_with_questions
from finetune.model.cuts import warn_of_cuts
from finetune.model.texts import TextFormat
from finetune.ragged import Ragged
from polyenc_core.arrays import Ints
from polyenc_core.console import log, warn
from polyenc_core.draws import below, derive, key_of, permutation
from polyenc_core.errors import UserError
from polyenc_core.storage import FolderKind, Json, replacing, staged
from shards.text.splits import VALID_OR_TEST
from shards.tokenizer import TextTokenizer

CACHE = FolderKind("polyenc-examples", "polyenc.json", "run's examples")
MOST_HELD_OUT = 5000
FEWEST_EXAMPLES = 4
_HOLD_OUT_SEED, _SHUFFLE_SEED, _WINDOW_SEED = 4, 5, 6


def _with_earlier_turns(examples: Iterable[Example], is_added: "array[int]") -> Iterator[Example]:
    def key(turns: list[str]) -> bytes:
        # The contexts of a long conversation have lost their first turns, so a turn is known by those just before it.
        return digest("\n".join(turns[-MAX_TURNS // 2 :]))

    seen: set[bytes] = set()
    for example in examples:
        turns = example.context
        first_new = len(turns)
        while first_new > 1 and key(turns[:first_new]) not in seen:
            first_new -= 1
        for end in range(first_new, len(turns)):
            seen.add(key(turns[: end + 1]))
            is_added.append(True)
            yield Example(turns[:end], [turns[end]], [], example.line, example.dialogue)
        seen.update(key([*turns, response]) for response in example.responses)
        is_added.append(False)
        yield example


def _held_out_dialogues(dialogues: Ints, config: FinetuneConfig) -> Ints:
    names, sizes = np.unique(dialogues, return_counts=True)
    # A draw keyed by the dialogue itself is the same for every --seed, so runs on one file can be compared.
    order = derive(key_of(_HOLD_OUT_SEED), names).argsort()
    wanted = min(MOST_HELD_OUT, max(2, config.valid_share * len(dialogues)))
    # One dialogue that is most of the file stays in training.
    order = order[sizes[order] <= max(1, len(dialogues) * max(0.5, config.valid_share))]
    if len(names) < 2 or not len(order):
        raise UserError(f"{config.train} holds one dialogue, so none can be held out. Add more, or give --valid.")
    return names[order[: min(len(names) - 1, int(sizes[order].cumsum().searchsorted(wanted)) + 1)]]


def _with_enough_candidates(examples: list[Example], train: ExampleSet) -> Iterator[Example]:
    """A few held-out responses would make too easy a test, so training responses join them."""
    held_out = list(dict.fromkeys(response for example in examples for response in example.responses))
    if len(held_out) >= DEFAULT_CANDIDATE_COUNT:
        yield from examples
        return
    others = np.unique(train.responses.values)
    others = others[permutation(key_of(_SHUFFLE_SEED), len(others))]
    for row, example in enumerate(examples):
        drawn = np.roll(others, below(derive(key_of(_WINDOW_SEED), row), len(others))[0])[: 2 * DEFAULT_CANDIDATE_COUNT]
        wrong = [text for text in dict.fromkeys(held_out + train.strings(drawn)) if text not in example.responses]
        yield dataclasses.replace(example, negatives=example.negatives or wrong[: DEFAULT_CANDIDATE_COUNT - 1])


def _unseen(valid: ExampleSet, train: ExampleSet, config: FinetuneConfig) -> ExampleSet:
    """Examples that are trained on would flatter the scores, the choice of checkpoint and the confidence."""

    def keys(examples: ExampleSet) -> Ints:
        named = np.array([int.from_bytes(digest(text)[:7]) for text in examples.all_texts()])
        contexts = Ragged(named[examples.contexts.values], examples.contexts.bounds).hashes()
        return derive(contexts[examples.responses.row_of_value], named[examples.responses.values]).astype(np.int64)

    rows = np.unique(valid.responses.row_of_value[np.isin(keys(valid), keys(train))])
    if not len(rows):
        return valid
    where = f" (the first at line {valid.lines[rows[0]]})" if valid.lines[rows[0]] else ""
    overlap = (
        f"{len(rows):,} of the {len(valid):,} examples in {config.valid or 'the validation split'}{where} "
        f"are also in {config.train}"
    )
    if 2 * len(rows) > len(valid):  # That is no accident, but a check that the model can learn its data.
        warn(f"{overlap}. With this overlap, the scores measure what was memorised.")
        return valid
    log(f"{overlap}, so they are not validated on.")
    return valid.subset(np.setdiff1d(np.arange(len(valid)), rows))


@dataclass(frozen=True)
class TrainingFile:
    """The examples of --train, before any are held out."""

    examples: ExampleSet
    # False for those that `augment` added.
    is_original: NDArray[np.bool_]

    @classmethod
    def read(cls, config: FinetuneConfig) -> Self:
        is_added = array("b")
        examples = read_examples(str(config.train), config)
        whole = ExampleSet.of(_with_earlier_turns(examples, is_added) if config.augment else examples)
        if (count := (whole.responses.lengths > 0).sum()) < FEWEST_EXAMPLES:
            raise UserError(
                f"{config.train} holds {count} example(s) with a right answer, too few for a batch. "
                f"At least {FEWEST_EXAMPLES} are needed, and hundreds to learn from."
            )
        return cls(whole, ~np.asarray(is_added, bool) if config.augment else np.ones(len(whole), bool))

    @cached_property
    def shape(self) -> TaskShape:
        return TaskShape.of(self.examples)


def _held_out(file: TrainingFile, trains: NDArray[np.bool_], config: FinetuneConfig) -> NDArray[np.bool_]:
    whole = file.examples
    is_held = np.isin(whole.dialogues, _held_out_dialogues(whole.dialogues[trains & file.is_original], config))
    if config.faq and file.shape.shares_answers:
        # An answer's only question stays. Once served, no answer has to do without a stored question.
        responses, rows = whole.responses.values, whole.responses.row_of_value
        is_only = ~np.isin(responses, responses[~is_held[rows]])
        fewer = is_held & ~np.isin(whole.dialogues, whole.dialogues[rows[is_only]])
        return fewer if fewer[rows].any() else is_held
    return is_held


def _validation_set(
    examples: list[Example], train: ExampleSet, shape: TaskShape, config: FinetuneConfig, is_held_out: bool
) -> ExampleSet:
    pool, questions = read_pool_with_questions(config) if config.faq else (list(read_pool(config)), [])
    if config.all_answers and not pool:
        known = train.strings(np.unique(train.responses.values))
        pool = known + (asked_for := [text for own in examples for text in own.responses])
        # Otherwise the wrong answers would have stored questions, and the right ones none.
        if shape.is_sheet and 2 * sum(map(set(known).__contains__, asked_for)) > len(asked_for):
            questions = list(train.questions_and_answers())
    if is_held_out:
        asked = {example.context[-1] for example in examples}
        questions = [question for question in questions if question[0] not in asked]
    return ExampleSet.of(
        examples if pool or not is_held_out else _with_enough_candidates(examples, train), pool, questions
    )


@dataclass(frozen=True)
class TaskData:
    train: ExampleSet
    valid: ExampleSet
    shape: TaskShape
    # So many of the last rows of `train` are those of `valid`. Only a sheet has any: see `all_rows_from`.
    held_out: int = 0

    @classmethod
    def read(cls, config: FinetuneConfig) -> Self:
        return cls.split(TrainingFile.read(config), config)

    @classmethod
    def split(cls, file: TrainingFile, config: FinetuneConfig) -> Self:
        whole = file.examples.as_questions() if config.faq else file.examples
        is_held = np.zeros(len(whole), bool)
        # Out-of-scope questions are a sheet's negatives.
        trains = (whole.responses.lengths > 0) | config.faq
        if not trains.all():
            log(f"{config.train}: {(~trains).sum():,} contexts have no right answer, and are not trained on.")
        if has_own := bool(config.valid or has_validation_split(str(config.train), config)):
            examples = list(read_examples(str(config.valid or config.train), config, VALID_OR_TEST))
        else:
            is_held = _held_out(file, trains, config)
            examples = [whole.example(row) for row in np.flatnonzero(is_held & file.is_original)]
        rows = np.flatnonzero(trains & ~is_held)
        train = whole.subset(rows)
        valid = _validation_set(examples, train, file.shape, config, is_held_out=not has_own)
        if has_own:
            valid = _unseen(valid, train, config)
        if len(np.union1d(train.responses.values, train.negatives.values)) < 2:
            raise UserError(
                f"Every example of {config.train} has the same response, so there is nothing to rank. Check --columns."
            )
        EvaluationSet(valid, config.candidate_count, config.valid_examples).check(
            config.valid or f"the held-out part of {config.train}"
        )
        if not config.faq:
            return cls(train, valid, file.shape)
        return cls(whole.subset(np.concatenate([rows, np.flatnonzero(is_held)])), valid, file.shape, int(is_held.sum()))

    def counts(self) -> Json:
        """`characters` is of an average example, for estimates."""
        train, sizes = self.train, self.train.texts.lengths
        return {
            "train": len(train),
            "valid": len(self.valid),
            "held_out": self.held_out,
            "shape": dataclasses.asdict(self.shape),
            "context_characters": float(sizes[train.contexts.values].sum() / len(train)),
            "response_characters": float(sizes[train.responses.values].mean()),
            "negatives": len(train.negatives.values) / len(train),
        }

    def save(self, folder: Path, text_format: TextFormat, tokenizer: TextTokenizer) -> None:
        with staged(folder, CACHE) as tmp_folder:
            for name, examples in (("train", self.train), ("valid", self.valid)):
                examples.save(tmp_folder / name)
                tokens = text_format.tokenize(tokenizer, examples.all_texts())
                tokens.save(tmp_folder / name, "tokens")
                if name == "train":
                    candidates = examples.responses.values, examples.negatives.values
                    warn_of_cuts("the training set", text_format, tokens, examples.contexts, *candidates)
                if (
                    tokenizer.unknown_id is not None
                    and name == "train"
                    and (unknown := (tokens.values == tokenizer.unknown_id).mean()) > 0.02
                ):
                    warn(
                        f"{unknown:.0%} of the tokens are unknown to this model. "
                        "Choose an --init for the text's language."
                    )
            CACHE.seal(tmp_folder, {"counts": self.counts()})

    def write_held_out(self, path: Path) -> None:
        with replacing(path) as tmp_path:
            write_native(map(self.valid.example, range(len(self.valid))), tmp_path)


def cached_counts(folder: Path) -> Json | None:
    """None unless the folder is whole. It may be deleted, since it can be made again from the task files."""
    if not CACHE.is_at(folder):
        return None
    sizes = {folder / name: entry.size for name, entry in CACHE.written(folder).items() if entry.size is not None}
    is_whole = all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())
    return dict(CACHE.read(folder)["counts"]) if is_whole else None


def open_cached(folder: Path, name: str) -> tuple[ExampleSet, Ragged]:
    """The examples, and their texts' tokens."""
    return ExampleSet.open(folder / name), Ragged.open(folder / name, "tokens")
