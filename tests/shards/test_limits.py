"""Input past a stated limit is refused in a process that could not hold it, and has little CPU time."""

import io
import json
import resource
import tarfile
import zipfile

import openpyxl
import psutil
import pytest

from polyenc_core.errors import UserError
from shards.text.files.opening import MAX_RECORD_SIZE, zstd
from tests.processes import on_ranks
from tests.shards.sets import read, texts_of
from tests.shards.writers import FORMS, dump, page, parquet, tar, workbook

pytestmark = pytest.mark.slow
MEMORY = 400 * 2**20
CPU_SECONDS = 20


def endless(start, filler=b"x"):
    """A small file that unpacks to 8 GiB."""
    return zstd.compress(start) + zstd.compress(filler * (2**23 // len(filler))) * 1024


def tar_header(kind):
    member = tarfile.TarInfo("a.txt")
    member.size, member.type = 2**33 - 1, kind
    return member.tobuf(tarfile.USTAR_FORMAT)


def sheet_with(old, new):
    rewritten = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(workbook([["q", "a"], ["x", "y"]]))) as book,
        zipfile.ZipFile(rewritten, "w") as out,
    ):
        for name in book.namelist():
            out.writestr(name, book.read(name).replace(old, new), zipfile.ZIP_DEFLATED)
    return rewritten.getvalue()


def sheet_with_one_text_in_every_row():
    """Each cell only points at the text."""
    rows = b'<row><c t="s"><v>0</v></c></row>' * 40_000
    rewritten = io.BytesIO(sheet_with(b"</sheetData>", rows + b"</sheetData>"))
    with zipfile.ZipFile(rewritten, "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 32_000}</t></si></sst>")
    return rewritten.getvalue()


def parquet_with_one_text_in_every_row():
    import pyarrow.parquet

    column, file = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["x" * 2**24]), io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), file, compression="zstd", store_schema=False)
    return file.getvalue()


def sheet_with_far_cells_in_many_tabs():
    """Each tab alone is within the cap."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    for tab in map(book.create_sheet, map(str, range(20))):
        tab["A1"], tab["CV50000"] = "q", "a"
    book.save(file)
    return file.getvalue()


LINE = b"x" * 999 + b"\n"
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
CASES = {
    "line of text": (lambda: endless(b"Some text.\n"), "line 2, is longer than the limit of 32 MiB"),
    "line of JSON": (lambda: endless(FORMS["reddit"].content() + b'{"body": "'), "line 10, is longer than the limit"),
    "item of an array": (lambda: endless(b'[{"text": "'), "longer than the limit"),
    "quoted cell": (lambda: endless(b'q,a\nx,y\n"', LINE), "line 3, is longer than the limit"),
    "row of many cells": (lambda: endless(b'q,a\n"', b'","' + LINE), "line 2, is longer than the limit"),
    "page": (lambda: endless(b"<mediawiki><page><text>\n", LINE), "longer than the limit"),
    "XML comment": (lambda: endless(b"<mediawiki><!--\n", LINE), "longer than the limit"),
    "doc block": (lambda: endless(b'<doc id="1" title="T">\n', LINE), "longer than the limit"),
    "tar member": (lambda: endless(tar_header(tarfile.REGTYPE)), "longer than the limit"),
    "tar header": (lambda: endless(tar_header(tarfile.GNUTYPE_LONGNAME)), "longer than the limit"),
    "Parquet row": (lambda: parquet([{"text": "x" * (MAX_RECORD_SIZE + 1)}], compression="zstd"), "than 32 MiB"),
    "Parquet dictionary": (parquet_with_one_text_in_every_row, "needs more memory"),
    "nested line": (
        lambda: b'{"text": ' + b"[" * 10**6 + b"]" * 10**6 + b"}\n",
        "nested deeper than the limit of 1024",
    ),
    "nested array": (lambda: b'[{"text": ' + b"[" * 10**6, "nested deeper than the limit of 1024"),
    "far cell": (lambda: sheet_with(b'r="B2"', b'r="XFD1048576"'), "Delete any stray cells"),
    "far cells in many tabs": (sheet_with_far_cells_in_many_tabs, "Delete any stray cells"),
    "members of one sample": (
        lambda: zstd.compress(tar([("a.json", b" " * 2**24)])[: 512 + 2**24]) * 99,
        "longer than",
    ),
    "Markdown page": (lambda: endless(b"# Title\n\nIt is long.\n\n", b"It goes on.\n\n"), "for a Markdown page"),
    "shared text": (sheet_with_one_text_in_every_row, "needs more memory"),
    "entities": (lambda: f'<!DOCTYPE m [<!ENTITY e0 "ha">{ENTITIES}]>\n{dump([page("&e12;", "")])}', "declares a DTD"),
    "outside entity": (
        lambda: f'<!DOCTYPE m [<!ENTITY e SYSTEM "other.txt">]>\n{dump([page("&e;", "")])}',
        "declares a DTD",
    ),
    "window": (lambda: b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + b"\x09\0\0x", "not enough memory"),
}


def _refusal_under_caps(path):
    import pyarrow.parquet  # noqa: F401  Its libraries alone would fill the cap.

    memory = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    try:
        read(path)
    except UserError as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize("case", CASES)
def test_refused_under_a_cap(saved, case):
    make, cause = CASES[case]
    path = saved(make())
    (message,) = on_ranks(1, _refusal_under_caps, path)
    assert str(path) in message and cause in message


def test_what_is_within_the_limits_is_read(saved):
    row = {"turns": ["a", "b"], "padding": "x" * (MAX_RECORD_SIZE - 5000), "nested": json.loads("[" * 500 + "]" * 500)}
    assert texts_of(saved(json.dumps(row))) == [["a", "b"]]


def test_a_workbook_is_capped_in_a_process_without_limits(saved):
    with pytest.raises(UserError, match=r"the limit of 537\.\d MB"):
        read(saved(sheet_with(b'r="B2"', b'r="AZ1048576"')))


def test_an_empty_formatted_cell_is_no_part_of_the_table(saved):
    far = b'<row r="1048576"><c r="AZ1048576" s="0"/></row></sheetData>'
    assert texts_of(saved(sheet_with(b"</sheetData>", far))) == [["x", "y"]]
