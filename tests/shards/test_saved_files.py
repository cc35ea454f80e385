"""Files as people save them give the clean file's result."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyenc_core.errors import UserError
from shards.text.files.opening import HEAD_BYTES, read_lines
from shards.text.options import clean_text
from tests.shards.sets import read, seeded, texts_of
from tests.shards.writers import DOCUMENTS, FORMS, KOREAN, TEXT_FORMS, chat_rows, delimited, json_lines, workbook

SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "legacy": lambda text: text.encode("latin-1" if "é" in text else "cp949"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines around": lambda text: f"\n\n{text}\n \n",
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
@pytest.mark.parametrize("documents", [DOCUMENTS, KOREAN], ids=["latin", "korean"])
def test_encodings_and_line_ends(saved, form, documents):
    text = FORMS[form].write(documents)
    assert {how: texts_of(saved(save(text))) for how, save in SAVINGS.items()} == dict.fromkeys(SAVINGS, documents)


@pytest.mark.parametrize("form", ["reddit", "convokit", "doc-json", "turns", "chat-csv", "csv", "doc-blocks"])
def test_blank_rows(saved, form):
    assert texts_of(saved(FORMS[form].write(DOCUMENTS).replace("\n", "\n\n"))) == DOCUMENTS


ROWS = chat_rows(DOCUMENTS)
TABLES = {
    "title above": [["Support chats, March"], [], *ROWS],
    "padded title": [["Export", "", ""], ["", "", ""], *ROWS],
    "spelled header": [[" Conversation ID", "SPEAKER ", "Text"], *ROWS[1:]],
    "empty rows": [row for filled in ROWS for row in (filled, ["", "", ""])],
    "repeated header": [*ROWS[:4], ROWS[0], *ROWS[4:]],
    "empty column": [["", *row, ""] for row in ROWS],
    "line breaks": [ROWS[0], *([*row[:2], row[2].replace(" ", "\n", 1)] for row in ROWS[1:])],
}


@pytest.mark.parametrize("table", TABLES)
def test_tables(saved, table):
    for delimiter in ",;\t|":
        assert texts_of(saved(delimited(TABLES[table], delimiter=delimiter), "chats.csv")) == DOCUMENTS
    assert texts_of(saved(workbook(TABLES[table]))) == DOCUMENTS


def test_numbers_where_text_is_expected(saved):
    rows = [["Q", "A"], ["six times seven?", 42], [2.5, "a half more"]]
    expected = [["six times seven?", "42"], ["2.5", "a half more"]]
    assert (
        texts_of(saved(workbook(rows))) == texts_of(saved(json_lines({"turns": row} for row in rows[1:]))) == expected
    )


def test_an_unquoted_tsv_keeps_its_quotation_marks(saved):
    rows = [['"Hi," she said', "no"], ["a", '5" nails']]
    assert texts_of(saved("q\ta\n" + "\n".join(map("\t".join, rows)), "pairs.tsv")) == rows


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,b,c", "line 3: 3 cells under a header of 2"), ('"a,b\nc,d', "line 3: a quotation mark is never")],
)
def test_an_ambiguous_row_is_named(saved, row, cause):
    with pytest.raises(UserError, match=cause):
        read(saved(f"q,a\nx,y\n{row}\n", "pairs.csv"))


@pytest.mark.parametrize(("line", "encoding"), [("Größe, ação", "latin-1"), ("안녕하세요", "cp949"), ("“né”", "utf-8")])
def test_the_first_accent_may_come_late(saved, line, encoding):
    path = saved(b"x" * HEAD_BYTES + f"\n{line}".encode(encoding))
    assert list(read_lines(path))[-1] == (2, line)


def test_a_stray_byte_does_not_garble_the_utf8_around_it(saved):
    bad = []
    lines = read_lines(saved(b"caf\xe9\n" + "안녕".encode()), lambda *problem: bad.append(problem))
    assert list(lines) == [(2, "안녕")]
    assert bad[0][1] == 1 and "--encoding" in bad[0][2]


@pytest.mark.parametrize(
    ("encoding", "turns"),
    [
        ("cp1251", ["Сегодня хорошая погода, пойдём гулять?", "Потом будем пить чай с вареньем."]),
        ("cp1250", ["Czy mogę zapłacić kartą?", "Tak, przyjmujemy też gotówkę i przelewy bieżące."]),
        ("cp1254", ["Mağaza kaçta açılıyor?", "Şubemiz sabah açılır, akşam kapanır."]),
        ("cp1252", ["What’s the price?", "It costs £5 – that’s all."]),
    ],
)
def test_a_guessed_encoding_is_right_and_named_once(saved, capsys, encoding, turns):
    plain = [["Is it open?", "It is."]] * 15_000  # Longer than the head.
    assert texts_of(saved(delimited([["q", "a"], *plain, turns]).encode(encoding), "faq.csv"))[-1] == turns
    assert capsys.readouterr().err.count(f"faq.csv is not UTF-8, and is read as {encoding}") == 1


@pytest.mark.parametrize("form", ["chat-csv", "array", "turns"])
def test_a_named_encoding_is_used(saved, capsys, form):
    documents = [["é", "ü"]]
    path = saved(FORMS[form].write(documents).encode("mac-roman"))
    assert [document.texts for document in read(path, encoding="MacRoman")[1]] == documents
    assert "guess" not in capsys.readouterr().err
    for name in ("klingon", "hex"):
        with pytest.raises(UserError, match="no such encoding"):
            read(path, encoding=name)


def test_a_json_array_on_one_long_line(saved):
    documents = [[f'say "{n}" \\', "[{" * 40] for n in range(4000)]
    assert texts_of(saved(json.dumps([{"turns": texts} for texts in documents]).encode("utf-8-sig"))) == documents


@seeded
@given(st.text())
def test_cleaning_is_composing_and_single_spacing(text):
    assert clean_text(text) == " ".join(unicodedata.normalize("NFC", text).split())


MARKS = st.text("\u0301\u0316\u0323\u0344\u0f73\u0f71\u0b47\u0b3e\u0385😀", min_size=30, max_size=200)


@seeded
@given(st.sampled_from("aǖ한"), MARKS)
def test_long_runs_of_marks_are_composed_as_python_does(letter, marks):
    assert clean_text(letter + marks) == unicodedata.normalize("NFC", letter + marks)


@pytest.mark.timeout(60)  # In quadratic time, each takes over five minutes.
@pytest.mark.parametrize(
    ("marks", "first", "second"), [("\u0301\u0316", "\u0316", "\u0301"), ("\u0f73", "\u0f71", "\u0f72")]
)
def test_very_long_runs_of_marks(marks, first, second):
    assert clean_text("0" + marks * 300_000) == "0" + first * 300_000 + second * 300_000


ANY_TURN = st.text(st.characters(exclude_categories=("Cc", "Cs")) | st.sampled_from('\n\t ",;|\\'), max_size=30)
WORDS = st.lists(st.text("bcdéßж한字&<", min_size=2, max_size=8), min_size=2, max_size=6)
SENTENCE = WORDS.map(lambda words: f"The {' '.join(words)} ends?")


@pytest.mark.parametrize("form", ["turns", "messages", "array", "chat-csv", "parquet-chat", "tar-json"])
@seeded
@given(documents=st.lists(st.lists(ANY_TURN.filter(str.strip), min_size=2, max_size=4), min_size=1, max_size=4))
@pytest.mark.slow
def test_any_turns_come_back(saved, form, documents):
    expected = [[" ".join(unicodedata.normalize("NFC", text).split()) for text in texts] for texts in documents]
    assert texts_of(saved(FORMS[form].content(documents))) == expected


@pytest.mark.parametrize("form", sorted(set(FORMS) - {"turns", "messages", "array", "chat-csv", "xlsx"}))
@settings(seeded, max_examples=12)
@given(documents=st.lists(st.lists(SENTENCE, min_size=2, max_size=4), min_size=1, max_size=4))
def test_any_sentences_come_back(saved, form, documents):
    assert texts_of(saved(FORMS[form].content(documents))) == documents
