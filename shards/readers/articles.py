"""Articles whose sentences may have holes, where a template or a formula stood."""

import itertools
import re
from collections.abc import Iterable

from shards.config import CorpusOptions
from shards.readers.records import Document, prose
from shards.text.read_stats import ReadStats

# Unicode's own mark for an object that cannot be shown.
HOLE = "\ufffc"
_PARENTHESIS = re.compile(r"( ?)\(([^()]*)\)")


def _without_parts_with_holes(parenthesis: re.Match[str]) -> str:
    space, parts = parenthesis[1], parenthesis[2].split(";")
    kept = [part for part in parts if HOLE not in part and part.strip(" ,")]
    if kept == parts:
        return parenthesis[0]
    return f"{space}({';'.join(kept).strip(' ,')})" if kept else ""


def article(paragraphs: Iterable[str], options: CorpusOptions, stats: ReadStats, title: str) -> Document | None:
    """A sentence with a hole is dropped, and those on either side of it make no pair.

    A parenthesis only loses the part with the hole: "Bonn (HOLE; 1949) is" gives "Bonn (1949) is".
    """
    whole = prose(
        (_PARENTHESIS.sub(_without_parts_with_holes, text) for text in paragraphs), options, ReadStats(), title
    )
    runs = itertools.groupby(whole.texts if whole else [], lambda sentence: HOLE in sentence)
    chains = [chain for has_holes, run in runs if not has_holes and len(chain := list(run)) > 1]
    if whole is None or not chains:
        stats.skip("no two whole sentences in a row" if whole else "fewer than two sentences")
        return None
    stats.kept += 1
    is_response = [position > 0 for chain in chains for position in range(len(chain))]
    parents = [index - 1 if responds else -1 for index, responds in enumerate(is_response)]
    return Document("prose", [*itertools.chain(*chains)], parents, is_response, whole.title)
