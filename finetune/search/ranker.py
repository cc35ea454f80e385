"""`Ranker`: a fine-tuned model that scores and ranks candidates."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from finetune.data.faq import Id, conditions, field_names
from finetune.model.head_config import InferencePrecision
from finetune.model.prompts import NO_GIVEN_PROMPTS, GivenPrompts
from finetune.model.towers import CrossEncoder, DualEncoder
from finetune.search.clusters import DEFAULT_SEARCH_SHARE
from finetune.search.confidence import TOP_K
from finetune.search.index import Index
from finetune.search.indexing import build_index, encode_texts
from finetune.search.lexical import sparse_vector
from finetune.search.results import Found, results_of
from finetune.search.searching import Search, encode_contexts, queries_of, reranked_scores, score_texts
from finetune.sources import load_model
from finetune.sources.source import StoredModel
from polyenc_core.console import warn
from polyenc_core.errors import UserError
from shards.text.options import clean_text, valid_unicode

# A string, or turns with the oldest first.
Context = str | Sequence[str]
Candidates = Iterable[str] | Mapping[Any, str]
DEFAULT_TOP = 5
DEFAULT_RERANK_TOP = 50


def context_turns(context: object) -> list[str]:
    turns = [context] if isinstance(context, str) else context
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, str) for turn in turns):
        raise UserError("A context must be a string or a list of strings.")
    if not (cleaned := [text for text in map(clean_text, turns) if text]):
        raise UserError("The context is empty. Give at least one turn with some text.")
    return cleaned


def _as_batch(context: object) -> tuple[list[list[str]], bool]:
    """A list of strings is one context's turns, so a batch is detected from the lists inside it."""
    if isinstance(context, list | tuple) and any(isinstance(item, list | tuple) for item in context):
        return list(map(context_turns, context)), True
    return [context_turns(context)], False


def _checked_contexts(contexts: Iterable[Context]) -> list[list[str]]:
    is_list = isinstance(contexts, Iterable) and not isinstance(contexts, str | bytes | Mapping)
    if not is_list or hasattr(contexts, "columns") or not (batch := list(map(context_turns, contexts))):
        raise UserError('Give a list of one or more contexts, such as ["hi"] or [["hi", "hey"]].')
    return batch


def _check_type(name: str, value: object, kinds: Any, what: str) -> None:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise UserError(f"{name} must be {what}, and is a {type(value).__name__}.")


def _checked_texts(candidates: Candidates) -> list[str]:
    if isinstance(candidates, str | bytes | Path | Index):
        raise UserError(
            "The candidates must be a list of strings. For a stored index, give `rank` an Index.open(folder)."
        )
    if hasattr(candidates, "columns") or hasattr(candidates, "column_names"):
        raise UserError('The candidates are a table. Give the column that holds them, as in frame["answer"].')
    _check_type("candidates", candidates, Iterable, "a list or a dict of strings")
    texts = list(candidates.values() if isinstance(candidates, Mapping) else candidates)
    for position, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise UserError(
                f"Candidate {position} is {'empty' if isinstance(text, str) else 'not a string'}. Leave it out."
            )
    return texts


def _by_id(candidates: Candidates, texts: list[str]) -> dict[Id, str]:
    if not isinstance(candidates, Mapping):
        firsts = {clean_text(text): position for position, text in reversed(list(enumerate(texts)))}
        return {position: texts[position] for position in sorted(firsts.values())}
    for name in candidates:
        if not isinstance(name, str) and not (isinstance(name, int | np.integer) and -(2**63) <= name < 2**63):
            raise UserError(f"The id {name!r} is neither a string nor a 64-bit integer. Make it one.")
    return {valid_unicode(name) if isinstance(name, str) else int(name): text for name, text in candidates.items()}


def _unpadded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """An array of arrays, since padding them to one length would change their scores."""
    return np.fromiter(arrays, object, len(arrays))


class Ranker:
    """Made by `Ranker.load`. Several threads may use one at once.

    A context is a string or a list of turns. A list of such lists is a batch, and gives a list of answers.
    """

    def __init__(
        self, stored: StoredModel, source: str | None = None, prompts: GivenPrompts = NO_GIVEN_PROMPTS
    ) -> None:
        self._stored, self._model = stored, stored.model
        # The folder or Hub id that it was loaded from, and the prompts that `load` was given.
        self.source, self.given_prompts = source, prompts
        self._may_warn = not self.is_calibrated

    def __repr__(self) -> str:
        return f"<Ranker: {self._model.config} on {self._model.device}>"

    @classmethod
    def load(
        cls,
        model: str | Path,
        device: str | torch.device | None = None,
        *,
        precision: InferencePrecision = "auto",
        context_prompt: str | None = None,
        candidate_prompt: str | None = None,
    ) -> Self:
        """`model` is a folder, a run or a Hub id. The default device is the GPU, if there is one.

        On a GPU the towers run in fp16, unless `precision` is "fp32". The prompts replace those of a model that is not
        fine-tuned.
        """
        _check_type("model", model, str | Path, "a folder, a run or a Hub id")
        _check_type("device", device, str | int | torch.device | None, "a name such as cpu or cuda:0")
        prompts = GivenPrompts(context_prompt, candidate_prompt)
        for name, prompt in prompts._asdict().items():
            _check_type(name, prompt, str | None, "a string")
        stored = load_model(model, device, precision, prompts=prompts)
        return cls(stored, str(Path(model).resolve() if Path(model).exists() else model), prompts)

    def score(self, context: Context | Sequence[Context], candidates: Candidates) -> list[Any]:
        """A score for each candidate, in their order; of a dict, for each value. Higher is better."""
        contexts, is_batch = _as_batch(context)
        scores = [row.tolist() for row in score_texts(self._stored, contexts, _checked_texts(candidates))]
        return scores if is_batch else list(scores[0])

    def encode_contexts(self, contexts: Iterable[Context]) -> NDArray[Any]:
        """[contexts, vectors, width]. Each item is one context: a string, or a list of turns.

        Where the number of vectors depends on the text, the result holds a [vectors, width] array for each context.
        """
        encoded = encode_contexts(self._stored, self._dual_encoder(), _checked_contexts(contexts))
        vectors = encoded.vectors.cpu().numpy()
        if encoded.counts is None:
            return vectors
        return _unpadded([rows[:count] for rows, count in zip(vectors, encoded.counts.tolist(), strict=True)])

    def encode_candidates(self, candidates: Candidates) -> NDArray[Any]:
        """[candidates, width], in their order; of a dict, for each value.

        Of a late-interaction model, the result holds a [tokens, width] array for each candidate.
        """
        self._dual_encoder()
        if not (texts := _checked_texts(candidates)):
            raise UserError("There are no candidates. Give at least one.")
        vectors = encode_texts(self._stored, texts)
        rows = vectors.rows.float().numpy()
        return rows if vectors.bounds is None else _unpadded(np.split(rows, vectors.bounds[1:-1]))

    def sparse_contexts(self, contexts: Iterable[Context]) -> list[dict[int, float]]:
        """Each context's terms and their weights. Its dot product with `sparse_candidates` is the lexical score."""
        batch = _checked_contexts(contexts)
        queries = queries_of(self._stored, batch)
        return [dict(zip(terms.tolist(), weights.tolist(), strict=True)) for terms, weights, _ in queries] or [
            {} for _ in batch
        ]

    def sparse_candidates(self, candidates: Candidates) -> list[dict[int, float]]:
        """In their order. They are empty if the model has no lexical part."""
        texts, lexicon = _checked_texts(candidates), self._stored.answers.lexicon
        return [sparse_vector(lexicon, text) if lexicon else {} for text in texts]

    def passages(self, candidates: Candidates) -> list[list[str]]:
        """Each candidate as the passages of which the best gives its neural score."""
        return self._stored.split(list(map(clean_text, _checked_texts(candidates))))

    def _dual_encoder(self) -> DualEncoder:
        if isinstance(self._model, CrossEncoder):
            raise UserError("A cross-encoder reads both texts together, so it has no vectors. Use `score` or `rank`.")
        return self._model

    def index(self, candidates: Candidates, *, approximate: bool = False) -> Index:
        """Encode candidates once.

        With a dict, its keys are the ids. With a list, a text's id is the index at which it first appears.
        """
        texts = _checked_texts(candidates)
        if not texts:
            raise UserError("There are no candidates. Give at least one.")
        return build_index(self._stored, _by_id(candidates, texts), approximate)

    def rank(
        self,
        context: Context | Sequence[Context],
        candidates: Index | Candidates,
        top: int = DEFAULT_TOP,
        *,
        min_score: float | None = None,
        min_confidence: float | None = None,
        rerank: "Ranker | None" = None,
        rerank_top: int = DEFAULT_RERANK_TOP,
        search_share: float = DEFAULT_SEARCH_SHARE,
        fields: str | Iterable[str] | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Up to `top` `Result`s, best first; none, if all are below `min_score` or `min_confidence`.

        `rerank` scores the best `rerank_top` again, and then gives the scores. In an approximate index, each
        context vector looks through `search_share` of the clusters; 1 makes the search exact. A result carries these
        `fields`, or by default those that were named when the candidates were read. `where`, such as
        {"tenant": "acme"}, ranks only the rows whose fields have that value, or one of a list.
        """
        _check_type("search_share", search_share, Real, "a number")
        _check_type("min_score", min_score, Real | None, "a number")
        _check_type("min_confidence", min_confidence, Real | None, "a number")
        _check_type("rerank", rerank, Ranker | None, "a Ranker, as Ranker.load gives it")
        if not all(isinstance(count, int | np.integer) and count >= 1 for count in (top, rerank_top)):
            raise UserError("top and rerank_top must be whole numbers of 1 or more.")
        if not 0 < search_share <= 1 or (min_score is not None and math.isnan(min_score)):
            raise UserError("search_share must be above 0 and at most 1, and min_score a number.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise UserError("min_confidence must be from 0 to 1, such as 0.9.")
        if min_confidence:
            (rerank or self).warn_if_uncalibrated()
        contexts, is_batch = _as_batch(context)
        index = candidates if isinstance(candidates, Index) else self.index(candidates)
        self.check_index(index)
        returned = index.records.returned_fields(None if fields is None else field_names(fields))
        if wanted := conditions({} if where is None else where):
            index.records.check_filter(wanted, returned)
            if not (index := index.where(wanted)).candidate_count:
                return [[] for _ in contexts] if is_batch else []
        search = Search(self._stored, contexts)
        found = search.best(index, max(top, rerank_top if rerank else TOP_K), search_share)
        if rerank is not None:
            matched = [search.matched(number, index, best) for number, best in enumerate(found)]
            found = list(map(Found.rescored, found, reranked_scores(rerank._stored, contexts, matched)))
        calibration = (rerank or self)._stored.answers.calibration
        ranked = (
            itertools.islice(
                results_of(best, index, calibration, returned, partial(search.passage, number, index)), top
            )
            for number, best in enumerate(found)
        )
        kept = [[result for result in results if result.reaches(min_score, min_confidence)] for results in ranked]
        return kept if is_batch else kept[0]

    @property
    def is_calibrated(self) -> bool:
        return bool(self._stored.answers.calibration.rows)

    @property
    def reads_conversations(self) -> bool:
        """False for an FAQ's model and an untrained encoder, which an earlier question would only confuse."""
        return not self._stored.answers.matches_questions

    def is_same_model(self, other: "Ranker") -> bool:
        return self._stored.fingerprint == other._stored.fingerprint

    def warn_if_uncalibrated(self) -> None:
        """Once."""
        if self._may_warn:
            self._may_warn = False
            warn(
                "This model has no calibration, so a confidence is only a softmax of its scores, and not the chance "
                "of being right. `polyenc finetune` calibrates a model on its held-out rows."
            )

    def check_index(self, index: Index) -> None:
        if index.model != self._stored.fingerprint:
            raise UserError(
                f"The index {index.name} was made by another model or --candidate-prompt, so its vectors mean nothing "
                "to this one. Index the candidates again with this model."
            )
