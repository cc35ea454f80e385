"""ConvAI2 and ParlAI's dialog format: each label answers all that its dialogue has said before it."""

import itertools
from collections.abc import Iterator
from functools import partial

from finetune.data.examples import Example, TaskOptions, TaskReader, wrong_ones
from shards.readers.episodes import Entries, convai2_entries, is_convai2, is_parlai, parlai_entries
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats


def _read(entries: Entries, source: InputFile, options: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    for episode, group in itertools.groupby(entries(source, stats), lambda entry: entry.episode):
        history: list[str] = []
        for entry in group:
            history += entry.texts
            if entry.labels and entry.is_silent and not history:
                stats.drop("an opening with no context")
            elif entry.labels:
                with stats.record_at(source.path, entry.line):
                    negatives = wrong_ones(entry.candidates, entry.labels, options.clean)
                    yield Example(list(history), entry.labels, negatives, entry.line, str(episode))
            history += entry.labels[:1]


CONVAI2_READER = TaskReader(is_convai2, partial(_read, convai2_entries), has_random_negatives=True)
PARLAI_READER = TaskReader(is_parlai, partial(_read, parlai_entries))
