"""Hard negatives: the wrong candidates that a model likes best."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example
from finetune.model.heads.head import ContextVectors
from finetune.model.towers import DualEncoder
from finetune.ragged import slices
from finetune.search.indexing import build_index
from finetune.search.searching import Search, encode_contexts
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, log
from polyenc_core.draws import Keys, derive, key_of, permutation
from polyenc_core.errors import UserError
from shards.text.options import clean_text

_CONTEXTS_AT_ONCE = 256
# The work for one context is bounded, so that the time grows only with the rows. Its vectors together look through this
# many candidates, and each through the second number at least.
_SCANNED_TOGETHER, _SCANNED_BY_EACH = 32_768, 5000
# With token vectors, this many candidates are scored exactly.
_RESCORED = 512
# A rule of thumb: a GPU searches this many times as much exactly, before the clusters on the CPU are the quicker.
_GPU_SPEEDUP = 100
_SPARE, _SPARE_SEED = 256, 8


def default_search_share(model: DualEncoder, contexts: ContextVectors, candidates: int) -> float:
    """1, which is an exact search, for few candidates."""
    scoring = model.scoring
    work = _RESCORED if scoring.per_token else max(_SCANNED_TOGETHER // contexts.vectors.shape[1], _SCANNED_BY_EACH)
    if not scoring.can_approximate or candidates <= work * (_GPU_SPEEDUP if model.device.type == "cuda" else 1):
        return 1
    return work / candidates


def _keys(stored: StoredModel, examples: ExampleSet) -> Keys:
    """For each text. They are equal for two that the model cannot tell apart."""
    texts, text_format = list(map(clean_text, examples.all_texts())), stored.model.text_format
    keys = text_format.candidate_keys(tokens := stored.tokenize(texts), np.arange(len(tokens)))
    # The keys cover only a first passage. An index gives copies one row, so they must share a key here too.
    numbers = {text: number for number, text in enumerate(texts)}
    is_split = stored.answers.passages & (tokens.as_candidates.lengths > text_format.max_candidate_tokens)
    return np.where(is_split, derive(keys, np.array([numbers[text] for text in texts])), keys)


def with_hard_negatives(
    stored: StoredModel,
    examples: ExampleSet,
    count: int,
    skip: int,
    margin: float | None = None,
    search_share: float | None = None,
) -> Iterator[Example]:
    """They come from the pool, or else from the file's responses.

    The best `skip` are passed over as likely right, and so is any that scores within `margin` of the right answer, as
    a fraction of that one's score (Moreira et al. 2024).
    """
    model = stored.model
    if not isinstance(model, DualEncoder):
        raise UserError("A cross-encoder cannot search a whole file. Mine with a model of another head.")
    responses = np.unique(examples.responses.values)
    texts = examples.pool if len(examples.pool) else responses
    keys = _keys(stored, examples)
    texts = texts[np.unique(keys[texts], return_index=True)[1]]
    if len(texts) < 2:
        raise UserError("There are fewer than two distinct responses, so none can be a negative. Give --candidates.")
    first_context = encode_contexts(stored, model, [examples.strings(examples.contexts[0])])
    if (share := search_share or default_search_share(model, first_context, len(texts))) < 1:
        log(f"Searching {len(texts):,} candidates approximately, with --search-share {share:.2g}. 1 is exact.")
    index = build_index(stored, dict(enumerate(examples.strings(texts))), share < 1)
    # The right answers that the index lacks get one of their own, to be scored in.
    absent = responses[~np.isin(keys[responses], keys[texts])] if margin is not None else responses[:0]
    others = build_index(stored, dict(enumerate(examples.strings(absent)))) if len(absent) else index
    places = {key: (others, row) for row, key in enumerate(keys[absent])}
    places |= {key: (index, row) for row, key in enumerate(keys[texts])}
    # An answer that the file gives to the same context elsewhere is right too.
    contexts, right = examples.contexts.hashes().tolist(), defaultdict(set)
    for row, key in zip(examples.responses.row_of_value, keys[examples.responses.values], strict=True):
        right[contexts[row]].add(key)
    spare = permutation(key_of(_SPARE_SEED), len(texts))

    def best_wrong(rows: Ints, top: int) -> Iterator[Ints]:
        """A context whose best `top` hold too many right answers is searched again, alone and deeper."""
        search = Search(stored, [examples.strings(examples.contexts[row]) for row in rows])
        for number, (row, (found, scores, *_)) in enumerate(zip(rows, search.best(index, top, share), strict=True)):
            is_right = np.vectorize(right[contexts[row]].__contains__, [bool])
            is_wrong = ~is_right(keys[texts[found]])
            if is_wrong.sum() < skip + count and top < len(texts):
                yield from best_wrong(rows[number : number + 1], 2 * top)
                continue
            wrong, scores = found[is_wrong][skip:], scores[is_wrong][skip:]
            if margin is not None and len(answers := keys[examples.responses[row]]):
                lowest = min(
                    search.scores(number, home, np.array([at]))[0] for home, at in map(places.__getitem__, answers)
                )
                wrong = wrong[scores < (ceiling := lowest - margin * abs(lowest))]
                # Where the right answer ranks low, the best of a sample take the place of a deeper search.
                drawn = spare[(row * _SPARE + np.arange(min(_SPARE, len(texts)))) % len(texts)]
                if len(wrong) < count and len(drawn := drawn[~np.isin(drawn, found) & ~is_right(keys[texts[drawn]])]):
                    order = (-(scores := search.scores(number, index, drawn))).argsort(kind="stable")
                    wrong = np.append(wrong, drawn[order[scores[order] < ceiling]])
            yield texts[wrong[:count]]

    without = 0
    with ProgressBar("Mining", len(examples)) as bar:
        for block in slices(len(examples), _CONTEXTS_AT_ONCE):
            rows = np.arange(*block.indices(len(examples)))
            for row, wrong in zip(rows, best_wrong(rows, skip + count * (1 if margin is None else 3) + 1), strict=True):
                without += not len(wrong)
                yield dataclasses.replace(examples.example(row), negatives=examples.strings(wrong))
            bar.advance(len(rows))
    if without and margin is not None:
        log(
            f"{without:,} examples get no negative, since the model ranks their answers last. --margin none gives some."
        )
