"""A BEIR folder: `qrels/SPLIT.tsv` joins the texts of `queries.jsonl` and `corpus.jsonl` by their ids."""

from collections.abc import Collection, Iterator

from finetune.data.examples import Example, TaskOptions, TaskReader
from polyenc_core.errors import UserError
from shards.text.columns.labels import label_parser
from shards.text.files.inputs import InputFile
from shards.text.files.splits import beir_file
from shards.text.read_stats import BadRecord, ColumnMapping, ReadStats
from shards.text.tables.table import Table, cell_text, open_table

_USED = {"context": ["query_id"], "response": ["corpus_id"], "label": ["score"]}


def _qrels(source: InputFile) -> Table | None:
    return open_table(source, lambda table: {"query_id", "corpus_id", "score"} <= set(table.header))


def _texts(source: InputFile, name: str, role: str, wanted: Collection[str], stats: ReadStats) -> dict[str, str]:
    """A document starts with its title, as it does when the corpus is given to `index` or as --candidates."""
    folder = source.path.absolute().parent.parent
    path = beir_file(folder, name)
    table = path and open_table(InputFile(path, source.options), lambda table: {"_id", "text"} <= set(table.header))
    if not path or not table:
        raise UserError(
            f"{source.path} holds BEIR's ids, whose texts must be in {folder / name}.jsonl, under _id and text. "
            "Give the whole BEIR folder."
        )
    used = ["title"] * (role == "response" and "title" in table.header) + ["text"]
    stats.mappings[path] = ColumnMapping(table.header, {"id": ["_id"], role: used})
    texts = {}
    for line, row in table.rows(stats):
        with stats.record_at(path, line):
            if (key := cell_text(row.get("_id"), "the id")) in wanted:
                texts[key] = "\n".join(filter(None, (cell_text(row.get(name), f"the {name}") for name in used)))
    return texts


def _read(source: InputFile, _: TaskOptions, stats: ReadStats) -> Iterator[Example]:
    if (table := _qrels(source)) is None:
        raise UserError(f"{source.path} has no columns query-id, corpus-id and score. Check --format.")
    stats.mappings[source.path] = ColumnMapping(table.header, _USED)
    is_relevant = label_parser("score", "1+")
    judged: dict[str, list[tuple[int, str, bool]]] = {}
    for line, row in table.rows(stats):
        with stats.record_at(source.path, line):
            query, document = (cell_text(row.get(name), name).strip() for name in ("query_id", "corpus_id"))
            judged.setdefault(query, []).append((line, document, is_relevant(row.get("score"))))
    queries = _texts(source, "queries", "context", judged, stats)
    documents = _texts(source, "corpus", "response", {name for rows in judged.values() for _, name, _ in rows}, stats)
    for query, rows in judged.items():
        found: dict[bool, list[str]] = {True: [], False: []}
        for line, document, is_right in rows:
            with stats.record_at(source.path, line):
                if query not in queries or not documents.get(document):
                    absent = f"query {query}" if query not in queries else f"document {document}"
                    raise BadRecord(f"the {absent[:80]} has no text in this BEIR folder")
                found[is_right].append(documents[document])
        if any(found.values()):
            yield Example([queries[query]], found[True], found[False], rows[0][0], f"query {query}", query)


READER = TaskReader(lambda source: _qrels(source) is not None, _read)
