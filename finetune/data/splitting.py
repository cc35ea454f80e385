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

from finetune.data.candidates import read_pool
from finetune.data.evaluation_set import DEFAULT_CANDIDATE_COUNT, EvaluationSet
from finetune.data.example_set import ExampleSet, TaskShape, digest
from finetune.data.examples import MAX_TURNS, Example, TaskOptions
from finetune.data.readers import has_validation_split, read_examples
from finetune.data.readers.pairs import write_native
from finetune.model.texts import TextFormat, Tokens
from finetune.ragged import Ragged, save_arrays
from polyenc_core.arrays import Ints
from polyenc_core.console import log, warn
from polyenc_core.draws import below, derive, key_of, permutation
from polyenc_core.errors import UserError
from polyenc_core.settings import Settings, setting
from polyenc_core.storage import FolderKind, Json, replacing, staged
from shards.text.files.splits import VALID_OR_TEST
from shards.tokenizer import TextTokenizer

CACHE = FolderKind("polyenc-examples", "polyenc.json", "run's examples")
MOST_HELD_OUT = 5000
FEWEST_EXAMPLES = 4
_HOLD_OUT_SEED, _SHUFFLE_SEED, _WINDOW_SEED = 4, 5, 6

Mask = NDArray[np.bool_]
MAIN_HEADING = "the data and the model"


class TaskFiles(Settings):
    heading = MAIN_HEADING

    train: str | None = setting(None, "The task file to train on.", flag="FILE", runtime=True)
    valid: str | None = setting(
        None, "The task file to validate on. Default: part of --train.", flag="FILE", runtime=True
    )
    augment: bool = setting(False, "A context's earlier turns become examples too.")


class SplitOptions(TaskOptions, TaskFiles):
    heading = TaskOptions.heading

    valid_share: float = setting(0.1, "Without --valid, the fraction of examples held out, up to 5,000.", gt=0, lt=1)
    all_answers: bool = setting(False, "Validate against all the answers of --train, instead of 20.")
    valid_examples: int | None = setting(None, "The most examples that a validation uses; null for all.", ge=1)

    @property
    def is_only_fitted(self) -> bool:
        """Whether the run takes no step."""
        return False

    @property
    def has_validation_set(self) -> bool:
        return bool(self.valid) or has_validation_split(str(self.train), self)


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


def _held_out_dialogues(dialogues: Ints, config: SplitOptions) -> Ints:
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


def _unseen(valid: ExampleSet, train: ExampleSet, config: SplitOptions) -> ExampleSet:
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
    is_original: Mask

    @classmethod
    def read(cls, config: SplitOptions) -> Self:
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

    def held_out(self, usable: Mask, config: SplitOptions) -> Mask:
        """The rows of some of the dialogues that have a `usable` row; or none, beside a validation set."""
        dialogues = self.examples.dialogues
        if config.has_validation_set:
            return np.zeros(len(dialogues), bool)
        return np.isin(dialogues, _held_out_dialogues(dialogues[usable & self.is_original], config))


def _validation_set(
    file: TrainingFile, train: ExampleSet, is_held: Mask, config: SplitOptions, with_questions: bool
) -> ExampleSet:
    if is_held_out := bool(is_held.any()):
        examples = [file.examples.example(row) for row in np.flatnonzero(is_held & file.is_original)]
    else:
        examples = list(read_examples(str(config.valid or config.train), config, VALID_OR_TEST))
    pool, questions = read_pool(config, with_questions)
    is_all_valid = config.is_only_fitted and config.valid == config.train
    if config.all_answers and not pool:
        known = train.strings(np.unique(train.responses.values))
        pool = known + (asked_for := [text for example in examples for text in example.responses])
        # Otherwise the wrong answers would have stored questions, and the right ones none.
        if file.shape.is_faq and not is_all_valid and 2 * sum(map(set(known).__contains__, asked_for)) > len(asked_for):
            questions = list(train.questions_and_answers())
    if not is_held_out:
        valid = ExampleSet.of(examples, pool, questions)
        return valid if is_all_valid else _unseen(valid, train, config)
    asked = {example.context[-1] for example in examples}
    questions = [question for question in questions if question[0] not in asked]
    return ExampleSet.of(examples if pool else _with_enough_candidates(examples, train), pool, questions)


@dataclass(frozen=True)
class TaskData:
    train: ExampleSet
    valid: ExampleSet
    shape: TaskShape
    # So many of the last rows of `train` are those of `valid`. They are trained on from the step `all_rows_from`.
    held_out: int = 0

    @classmethod
    def of(
        cls, file: TrainingFile, usable: Mask, is_held: Mask, config: SplitOptions, with_questions: bool = False
    ) -> Self:
        train = file.examples.subset(np.flatnonzero(usable & ~is_held))
        valid = _validation_set(file, train, is_held, config, with_questions)
        if len(np.unique(train.candidate_texts)) < 2:
            raise UserError(
                f"Every example of {config.train} has the same response, so there is nothing to rank. Check --columns."
            )
        EvaluationSet(valid, config.candidate_count, config.valid_examples).check(
            config.valid or f"the held-out part of {config.train}"
        )
        return cls(train, valid, file.shape)

    @classmethod
    def split(cls, file: TrainingFile, config: SplitOptions) -> Self:
        """The usual split, which trains on the examples that have a right answer."""
        answered = file.examples.responses.lengths > 0
        if not answered.all():
            log(f"{config.train}: {(~answered).sum():,} contexts have no right answer, and are not trained on.")
        return cls.of(file, answered, file.held_out(answered, config), config)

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

    def save(self, folder: Path, text_format: TextFormat, tokenizer: TextTokenizer, trains: bool = True) -> None:
        with staged(folder, CACHE) as tmp_folder:
            for name, examples in (("valid", self.valid), ("train", self.train)):
                (tmp_folder / name).mkdir()
                save_arrays(examples, tmp_folder / name)
            (tokens := text_format.tokenize(tokenizer, examples.all_texts())).save(tmp_folder / "train")
            if trains:
                text_format.warn_of_cuts("the training set", tokens, examples.candidate_texts, examples.contexts)
            if (unknown := np.mean(tokens.as_turns.values == tokenizer.unknown_id)) > 0.02:
                warn(
                    f"{unknown:.0%} of the tokens are unknown to this model. Choose an --init for the text's language."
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


def cached_training(folder: Path) -> tuple[ExampleSet, Tokens]:
    """The examples, and their texts' tokens."""
    return ExampleSet.open(folder / "train"), Tokens.open(folder / "train")


def cached_validation(folder: Path) -> ExampleSet:
    return ExampleSet.open(folder / "valid")
