"""ConvoKit's `utterances.jsonl`."""

from collections.abc import Iterator

from shards.config import CorpusOptions
from shards.readers.records import Reader, Record, may_respond
from shards.readers.threads import assemble_thread, is_deleted
from shards.text.inputs import InputFile
from shards.text.tables import cell_text, name_text
from shards.text.tally import BadRecord, Tally


def _recognises(source: InputFile) -> bool:
    return source.has_keys("id", "text", "reply-to") or source.has_keys("id", "text", "reply_to")


def _root_of(name: str, parents: dict[str, str]) -> str:
    path: dict[str, None] = {}
    while name in parents and name not in path:
        path[name] = None
        name = parents[name]
    parents.update({step: name for step in path if step != name})
    return name


def _read(source: InputFile, options: CorpusOptions, tally: Tally) -> Iterator[Record]:
    # ConvoKit names each utterance's conversation. In a file that does not, the roots are found in memory.
    parents: dict[str, str] = {}
    waiting = []
    for number, item in source.objects(tally):
        with tally.record_at(source.path, number):
            name, text = cell_text(item.get("id"), "id"), cell_text(item.get("text"), "text")
            parent = cell_text(item.get("reply_to", item.get("reply-to")), "reply_to") or None
            thread = cell_text(item.get("conversation_id", item.get("root")), "conversation_id")
            if not name or "text" not in item:
                raise BadRecord("it lacks an id or a text")
            if options.drop_deleted and is_deleted(text):
                tally.drop("deleted")
                continue
            tally.read += 1
            record = [name, parent, text, may_respond(name_text(item.get("speaker", item.get("user"))), options)]
            if thread:
                yield thread, record
            else:
                waiting.append((name, record))
                parents.update({name: parent} if parent else {})
    for name, record in waiting:
        yield _root_of(name, parents), record


READER = Reader(_recognises, _read, assemble_thread, "utterances")
