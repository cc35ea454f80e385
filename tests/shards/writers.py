"""The same documents, each a list of texts, written in every format that polyenc reads."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape

from shards.text.files.opening import zstd

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
DOCUMENTS = [
    ["The café opened at nine.", "Nobody came; it rained, and rained.", "Was it too early?"],
    ["A naïve plan is still a plan.", "It needs tea & patience."],
    ["Rivers run downhill.", "Boats follow them.", "Sailors sing.", "Then they sleep."],
]
KOREAN = [["오늘 날씨가 좋습니다.", "공원에 갈까요?", "네, 좋아요."], ["배가 고픕니다.", "밥을 먹읍시다."]]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet(rows, **options):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def arrow(rows, is_stream=True):
    import pyarrow

    file, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with (pyarrow.ipc.new_stream if is_stream else pyarrow.ipc.new_file)(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def workbook(rows, **more_sheets):
    import openpyxl

    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for name, more_rows in more_sheets.items():
        sheet = book.create_sheet(name)
        for row in more_rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def comment(name, parent, thread, body, **fields):
    parent_id = f"t1_{parent}" if parent else f"t3_{thread}"
    defaults = {"author": "someone", "subreddit": "pets", "score": 1, "created_utc": 1}
    return {"id": name, "parent_id": parent_id, "link_id": f"t3_{thread}", "body": body, **defaults, **fields}


def submission(name, title, selftext="", **fields):
    return {"id": name, "title": title, "selftext": selftext, "author": "someone", "subreddit": "pets", **fields}


def page(title, text, namespace=0, extra=""):
    revision = f'<revision>\n<text xml:space="preserve">{escape(text)}</text>\n</revision>'
    return f"<page>\n<title>{title}</title>\n<ns>{namespace}</ns>{extra}\n{revision}\n</page>\n"


def dump(pages, header="", version="0.11"):
    return f'<mediawiki xmlns="http://www.mediawiki.org/xml/export-{version}/">\n{header}{"".join(pages)}</mediawiki>\n'


def _turns(documents):
    return [(f"d{n}", place, text) for n, texts in enumerate(documents) for place, text in enumerate(texts)]


def chat_rows(documents):
    return [["conversation_id", "speaker", "text"], *([d, "ab"[n % 2], text] for d, n, text in _turns(documents))]


def _reddit(documents):
    return json_lines(comment(f"{d}x{n}", n and f"{d}x{n - 1}", d, escape(text)) for d, n, text in _turns(documents))


def _convokit(documents):
    return json_lines(
        {"id": f"{d}x{n}", "text": text, "reply-to": f"{d}x{n - 1}" if n else None} for d, n, text in _turns(documents)
    )


def _replies(documents):
    rows = [(f"{d}x{n}", f"{d}x{n - 1}" if n else "", escape(text)) for d, n, text in _turns(documents)]
    return delimited([("message_id", "in_reply_to", "body"), *rows])


def _dialogue_lines(documents):
    return "".join(" __eou__ ".join([*texts, "\n"]) for texts in documents)


def _convai2(turns):
    lines = ("\t".join(turns[start : start + 2]) for start in range(0, len(turns), 2))
    return "".join(f"{number} {line}\n" for number, line in enumerate(lines, 1))


def _parlai(turns):
    lines = ("text:" + "\tlabels:".join(turns[start : start + 2]) for start in range(0, len(turns), 2))
    return "\n".join(lines) + "\tepisode_done:True\n"


def _labelled_lines(documents):
    return "".join("\t".join(["1", *texts]) + "\n" for texts in documents)


def _blocks(documents):
    return "".join(
        f'<doc id="{n}" url="u?curid={n}" title="T{n}">\nT{n}\n\n{escape(" ".join(texts))}\n\n</doc>\n'
        for n, texts in enumerate(documents)
    )


def _articles(documents):
    return json_lines({"id": n, "url": "u", "title": "T", "text": " ".join(d)} for n, d in enumerate(documents))


def _messages(documents):
    roles = ("user", "assistant")
    return [{"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(d)]} for d in documents]


def _prose_rows(documents):
    return [{"text": " ".join(texts)} for texts in documents]


def _members(documents):
    return tar((f"{n}.txt", " ".join(texts).encode()) for n, texts in enumerate(documents))


@dataclass(frozen=True)
class Form:
    format: str
    kind: str
    write: Any  # Gives text or bytes.

    def content(self, documents=DOCUMENTS):
        written = self.write(documents)
        return written.encode() if isinstance(written, str) else written


TEXT_FORMS = {
    "reddit": Form("reddit", "conversation", _reddit),
    "convokit": Form("convokit", "conversation", _convokit),
    "mediawiki": Form("mediawiki", "prose", lambda ds: dump(page("T", " ".join(texts)) for texts in ds)),
    "doc-blocks": Form("wikiextractor", "prose", _blocks),
    "doc-json": Form("wikiextractor", "prose", _articles),
    "turns": Form("jsonl", "conversation", lambda ds: json_lines({"turns": texts} for texts in ds)),
    "messages": Form("jsonl", "conversation", lambda ds: json_lines(_messages(ds))),
    "documents": Form("jsonl", "prose", lambda ds: json_lines(_prose_rows(ds))),
    "array": Form("table", "conversation", lambda ds: json.dumps(_messages(ds), ensure_ascii=False, indent=1) + "\n"),
    "chat-csv": Form("chat", "conversation", lambda ds: delimited(chat_rows(ds))),
    "replies": Form("replies", "conversation", _replies),
    "eou": Form("dialogue-lines", "conversation", _dialogue_lines),
    "convai2": Form("convai2", "conversation", lambda ds: "".join(map(_convai2, ds))),
    "parlai": Form("parlai", "conversation", lambda ds: "".join(map(_parlai, ds))),
    "labelled": Form("labelled-tsv", "conversation", _labelled_lines),
    "csv": Form("table", "prose", lambda ds: delimited([("id", "text"), *enumerate(map(" ".join, ds))])),
    "lines": Form("text", "prose", lambda ds: "\n\n".join(map("\n".join, ds)) + "\n"),
}
BINARY_FORMS = {
    "parquet": Form("parquet", "prose", lambda ds: parquet(_prose_rows(ds))),
    "parquet-chat": Form("parquet", "conversation", lambda ds: parquet(_messages(ds))),
    "arrow": Form("arrow", "conversation", lambda ds: arrow(_messages(ds))),
    "xlsx": Form("chat", "conversation", lambda ds: workbook(chat_rows(ds))),
    "tar": Form("webdataset", "prose", _members),
    "tar-json": Form(
        "webdataset",
        "conversation",
        lambda ds: tar((f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(_messages(ds))),
    ),
}
FORMS = {**TEXT_FORMS, **BINARY_FORMS}
