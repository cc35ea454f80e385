"""Hard negatives: the wrong candidates that a model likes best."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from finetune.ragged import slices
from finetune.ranking.model import DualEncoder
from finetune.ranking.search import exact_search
from finetune.ranking.stored import StoredModel
from finetune.tasks.example_set import ExampleSet
from finetune.tasks.examples import Example
from polyenc_core.console import ProgressBar
from polyenc_core.errors import UserError

_CONTEXTS_AT_ONCE = 256


def with_hard_negatives(stored: StoredModel, examples: ExampleSet, count: int, skip: int) -> Iterator[Example]:
    """They come from the pool, or else from the file's responses. The best `skip` are passed over as likely right."""
    model, text_format = stored.model, stored.model.text_format
    if not isinstance(model, DualEncoder):
        raise UserError("A cross-encoder cannot search a whole file. Mine with a bi- or poly-encoder.")
    tokens = stored.tokenize(examples.all_texts())
    texts = examples.pool if len(examples.pool) else np.unique(examples.responses.values)
    keys, firsts = np.unique(text_format.candidate_keys(tokens, texts), return_index=True)
    if len(keys) < 2:
        raise UserError("There are fewer than two distinct responses, so none can be a negative. Give --candidates.")
    texts = texts[firsts]
    vectors = model.encode_candidates(tokens, texts)
    # An answer that the file gives to the same context elsewhere is right too.
    contexts, right = examples.contexts.hashes().tolist(), defaultdict(set)
    response_keys = text_format.candidate_keys(tokens, examples.responses.values)
    for row, key in zip(examples.responses.row_of_value, response_keys, strict=True):
        right[contexts[row]].add(key)
    with ProgressBar("Mining", len(examples)) as bar:
        for block in slices(len(examples), _CONTEXTS_AT_ONCE):
            rows = np.arange(*block.indices(len(examples)))
            top = min(len(texts), skip + count + max(len(right[contexts[row]]) for row in rows))
            encoded = model.encode_contexts(tokens, examples.contexts.take(rows))
            for row, best in zip(rows, exact_search(model.scoring, encoded, vectors, top).rows.tolist(), strict=True):
                wrong = [texts[index] for index in best if keys[index] not in right[contexts[row]]]
                yield dataclasses.replace(examples.example(row), negatives=examples.strings(wrong[skip : skip + count]))
            bar.advance(len(rows))
