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
from finetune.search.index import Index
from finetune.search.indexing import check_approximate, encode_texts
from finetune.search.records import Records
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError

_CONTEXTS_AT_ONCE = 256
# The work for one context is bounded, so that the time grows only with the rows. Its vectors together look through this
# many candidates, and each through the second number at least.
_SCANNED_TOGETHER, _SCANNED_BY_EACH = 32_768, 5000
# With token vectors, this many candidates are scored exactly.
_RESCORED = 512
# A rule of thumb: a GPU searches this many times as much exactly, before the clusters on the CPU are the quicker.
_GPU_SPEEDUP = 100


def default_search_share(model: DualEncoder, contexts: ContextVectors, candidates: int) -> float:
    """1, which is an exact search, for few candidates."""
    scoring = model.scoring
    work = _RESCORED if scoring.per_token else max(_SCANNED_TOGETHER // contexts.vectors.shape[1], _SCANNED_BY_EACH)
    if not scoring.can_approximate or candidates <= work * (_GPU_SPEEDUP if model.device.type == "cuda" else 1):
        return 1
    return work / candidates


def with_hard_negatives(
    stored: StoredModel, examples: ExampleSet, count: int, skip: int, search_share: float | None = None
) -> Iterator[Example]:
    """They come from the pool, or else from the file's responses. The best `skip` are passed over as likely right."""
    model, text_format = stored.model, stored.model.text_format
    if not isinstance(model, DualEncoder):
        raise UserError("A cross-encoder cannot search a whole file. Mine with a model of another head.")
    tokens = stored.tokenize(examples.all_texts())
    texts = examples.pool if len(examples.pool) else np.unique(examples.responses.values)
    keys, firsts = np.unique(text_format.candidate_keys(tokens, texts), return_index=True)
    if len(keys) < 2:
        raise UserError("There are fewer than two distinct responses, so none can be a negative. Give --candidates.")
    texts = texts[firsts]
    first_context = model.encode_contexts(tokens, examples.contexts.take(np.arange(1)))
    share = search_share or default_search_share(model, first_context, len(texts))
    if share < 1:
        check_approximate(stored)
        log(f"Searching {len(texts):,} candidates approximately, with --search-share {share:.2g}. 1 is exact.")
    vectors = encode_texts(stored, examples.strings(texts))
    index = Index.of(Records.blank(len(texts)), vectors, stored.fingerprint, share < 1)
    # An answer that the file gives to the same context elsewhere is right too.
    contexts, right = examples.contexts.hashes().tolist(), defaultdict(set)
    response_keys = text_format.candidate_keys(tokens, examples.responses.values)
    for row, key in zip(examples.responses.row_of_value, response_keys, strict=True):
        right[contexts[row]].add(key)

    def best_wrong(rows: Ints, encoded: ContextVectors, top: int) -> Iterator[list[int]]:
        """A context whose best `top` hold too many right answers is searched again, alone and deeper."""
        found = index.search(model.scoring, encoded, min(top, len(texts)), share).rows.tolist()
        for number, (row, best) in enumerate(zip(rows, found, strict=True)):
            wrong = [texts[candidate] for candidate in best if keys[candidate] not in right[contexts[row]]]
            if len(wrong) < skip + count and top < len(texts):
                alone = slice(number, number + 1)
                (wrong,) = best_wrong(rows[alone], encoded.take(alone), 2 * top)
            yield wrong

    with ProgressBar("Mining", len(examples)) as bar:
        for block in slices(len(examples), _CONTEXTS_AT_ONCE):
            rows = np.arange(*block.indices(len(examples)))
            encoded = model.encode_contexts(tokens, examples.contexts.take(rows))
            for row, wrong in zip(rows, best_wrong(rows, encoded, skip + count + 1), strict=True):
                yield dataclasses.replace(examples.example(row), negatives=examples.strings(wrong[skip : skip + count]))
            bar.advance(len(rows))
