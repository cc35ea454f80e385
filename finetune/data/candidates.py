"""Candidates by their ids, with their named columns and, in FAQ data, their questions."""

from collections import Counter
from collections.abc import Sequence

import orjson

from finetune.data.candidate_files import Found, found_in, has_columns
from finetune.data.examples import RowOptions, TaskOptions, TaskReadStats, are_questions
from finetune.data.faq import Candidate, CandidateDict, Fields, Id, StoredQuestion, out_of_scope_questions
from finetune.data.readers import check_answered, report_reading
from polyenc_core.console import log
from polyenc_core.errors import UserError, suggestion
from polyenc_core.settings import setting
from shards.text.files.inputs import InputFile, expand_inputs
from shards.text.files.splits import DOCUMENTS
from shards.text.options import composed, valid_unicode
from shards.text.read_stats import BadRecord, ReadStats
from shards.text.redaction import redacted_ids
from shards.text.roles import column_numbers, has_named_columns
from shards.text.tables.table import cell_text, open_table


def _stored(text: str, options: RowOptions) -> str:
    """Line breaks stay, since the text is shown to people."""
    if options.redact:
        return options.clean(text)
    return composed(valid_unicode(text).replace("\r\n", "\n").strip())


def _field(cell: object, options: RowOptions) -> str:
    """In JSON a line break becomes \\n, which would hide the word after it from a pattern. So items go first."""

    def items_stored(value: object) -> object:
        if isinstance(value, dict):
            return {_stored(str(key), options): items_stored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(items_stored, value))
        return _stored(value, options) if isinstance(value, str) else value

    if isinstance(cell, list | dict):
        cell = orjson.dumps(items_stored(cell), default=str).decode()
    return _stored(cell_text(cell, "a field"), options)


class _WithFields(TaskOptions):
    fields: list[str] = setting([], "The columns to store.")

    @property
    def field_columns(self) -> Sequence[str]:
        return self.fields


class _Collector:
    """Texts are keyed by their cleaned form. Each of the user's ids is a candidate, even if another has its text."""

    def __init__(self, options: RowOptions, fields: Sequence[str], with_questions: bool, stats: ReadStats) -> None:
        self._options, self._fields, self._with_questions, self._stats = options, fields, with_questions, stats
        # For each text, its ids. None stands for the rows without one.
        self.texts: dict[str, dict[Id | None, str]] = {}
        self.counts: Counter[str] = Counter()
        self._text_of_id: dict[Id, str] = {}
        self._questions: dict[tuple[str, Id | None], list[StoredQuestion]] = {}
        self._other_fields: dict[tuple[str, Id | None], dict[object, Fields]] = {}
        self.out_of_scope: list[StoredQuestion] = []
        self.contexts = self._conversations = 0

    @property
    def keeps_questions(self) -> bool:
        return self._with_questions and are_questions(self.contexts, self._conversations)

    def add(self, found: Found) -> None:
        self.contexts += bool(found.context)
        self._conversations += len(found.context) > 1
        fields: Fields = {name: _field(found.row.get(name), self._options) for name in self._fields}
        if found.context and not found.text:
            self.out_of_scope.append(StoredQuestion(_stored(found.context[0], self._options), fields))
        elif key := self._options.clean(found.text):
            self._add_text(key, found, fields)
        elif found.text.strip():
            self._stats.skip("nothing left by --redact")

    def _add_text(self, key: str, found: Found, fields: Fields) -> None:
        if found.id is not None and self._text_of_id.setdefault(found.id, key) != key:
            raise BadRecord(
                f"the id {self._options.clean(str(found.id))} already belongs to another text "
                "(if the column holds no ids of candidates, add id=none to --columns)"
            )
        if found.id not in (ids := self.texts.setdefault(key, {})):
            ids[found.id] = text = key if found.text == key else _stored(found.text, self._options)
            if fields or found.body:
                ids[found.id] = candidate = Candidate(text)
                candidate.fields, candidate.body = fields, found.body and self._options.clean(found.body)
        elif isinstance(first := ids[found.id], Candidate) and fields != first.fields:
            self._other_fields.setdefault((key, found.id), {})[tuple(fields.values())] = fields
        elif found.counts and not (found.context and self._with_questions):
            self._stats.skip("duplicate")
        self.counts[key] += found.counts
        if self._with_questions and (question := _stored("\n".join(found.context), self._options)):
            self._questions.setdefault((key, found.id), []).append(StoredQuestion(question, fields))

    def _rows(self, key: str, name: Id | None) -> list[Fields]:
        """The distinct fields of the rows with this text and id."""
        if (first := self.texts[key].get(name)) is None:
            return []
        return [first.fields if isinstance(first, Candidate) else {}, *self._other_fields.get((key, name), {}).values()]

    def candidates(self, min_count: int) -> CandidateDict:
        names, texts = list[Id | None](), list[str]()
        out_of_scope = [question for question in self.out_of_scope if question.text]
        for position, (key, ids) in enumerate(self.texts.items()):
            if max(1, self.counts[key]) < min_count:
                self._stats.skip(f"said fewer than {min_count} times")
                continue
            # Rows without an id join the first that has their text, unless they may be another tenant's.
            named = [name for name in ids if name is not None]
            joins = bool(named) and all(row in self._rows(key, named[0]) for row in self._rows(key, None))
            for name in named if joins else ids:
                text = ids[name]
                if isinstance(text, Candidate):
                    text.other_fields = self._rows(key, name)[1:]
                if self.keeps_questions:
                    text = text if isinstance(text, Candidate) else Candidate(text)
                    joined = self._questions.pop((key, None), []) if joins else []
                    text.questions = self._questions.pop((key, name), []) + joined
                    text.out_of_scope = out_of_scope
                names.append(name if self._text_of_id else position)
                texts.append(text)
        unique = redacted_ids(names, self._options.redacted_id if self._text_of_id else str)
        return CandidateDict(zip(unique, texts, strict=True))


def _note_fields(name: str, fields: Sequence[str], stats: ReadStats) -> None:
    known = [column for mapping in stats.mappings.values() for column in mapping.header if column]
    if missing := [field for field in fields if field not in known]:
        cure = suggestion(missing[0], known) if known else "Leave out --fields."
        raise UserError(f"--fields names '{missing[0]}', and {name} has no such column. {cure}")
    for mapping in stats.mappings.values():
        if named := [field for field in fields if field in mapping.header]:
            mapping.used["fields"] = named


def read_candidates(
    name: str, given: RowOptions, min_count: int = 1, fields: Sequence[str] = (), with_questions: bool = False
) -> dict[Id, str]:
    """Each text by its id, which is the user's, or else its index among the distinct texts, from 0."""
    options = _WithFields.build({**given.model_dump(), "fields": list(fields)})
    stats = TaskReadStats(strict=not options.skip_bad_rows)
    collector, first_blank = _Collector(options, fields, with_questions, stats), ""
    for path in expand_inputs([name], DOCUMENTS, log):
        for found in found_in(InputFile(path, options), options, stats):
            try:
                collector.add(found)
            except BadRecord as error:
                stats.bad(path, found.line, str(error))
            if collector.out_of_scope and not first_blank:
                first_blank = f"{path}, line {found.line}"
    if unanswered := len(collector.out_of_scope):
        check_answered(name, collector.contexts, unanswered, first_blank)
    candidates = collector.candidates(min_count)
    if not collector.keeps_questions:
        stats.skip("a question without an answer", unanswered)
        for mapping in stats.mappings.values():
            mapping.used.pop("context", None)
    _note_fields(name, fields, stats)
    report_reading(name, stats)
    if not candidates:
        raise UserError(
            f"{name} holds no candidates{'. Lower --min-count' if collector.texts else '. Check the file'}."
        )
    if collector.keeps_questions:
        count = unanswered + sum(len(text.questions) for text in candidates.values() if isinstance(text, Candidate))
        out_of_scope = f", {unanswered:,} of them out of scope" if unanswered else ""
        log(f"{name}: {len(candidates):,} answers, found by their text and by {count:,} questions{out_of_scope}.")
    if repeated := len(candidates) - len(set(candidates.values())):
        log(f"{name}: {repeated:,} ids repeat a text, and each is a result. To merge them, add id=none to --columns.")
    return candidates


def _has_task_columns(name: str, options: TaskOptions) -> bool:
    named = options.named_columns
    source = InputFile(expand_inputs([name], DOCUMENTS)[0], options)
    is_table = source.container != "text" or ".csv" in source.path.suffixes or has_columns(source)
    if "response" not in named or (column_numbers(named) and not is_table):
        return False
    return open_table(source, lambda table: has_named_columns(table.header, named)) is not None


def _as_pooled(cleaned: str, text: str) -> str:
    if not isinstance(text, Candidate) or not text.body:
        return cleaned
    (pooled := Candidate(cleaned)).body = text.body
    return pooled


def read_pool(options: TaskOptions, with_questions: bool = False) -> tuple[list[str], list[tuple[str, str | None]]]:
    """The texts of --candidates; and `with_questions`, each question that it stores, with its answer."""
    if not options.candidates:
        return [], []
    # The pool has its own format. The task file's --columns apply only if the pool has all those columns too.
    columns = options.columns if _has_task_columns(options.candidates, options) else None
    shared = {key: getattr(options, key) for key in ("redact", "encoding", "skip_bad_rows")}
    try:
        pool_options = RowOptions(**shared, columns=columns)
        texts = read_candidates(options.candidates, pool_options, with_questions=with_questions).values()
    except UserError as error:
        if "--columns" not in str(error):
            raise
        raise UserError(
            f"{error} Here those flags describe the task file, so give the pool one column called `text`, "
            "or two called `question` and `answer`."
        ) from None
    answers = (text for text in texts if isinstance(text, Candidate))
    questions: list[tuple[str, str | None]] = [
        (options.clean(question.text), options.clean(answer)) for answer in answers for question in answer.questions
    ]
    questions += [(options.clean(question.text), None) for question in out_of_scope_questions(texts)]
    return [_as_pooled(options.clean(text), text) for text in texts], questions
