import json
import textwrap

import pytest

from polyenc_core.errors import UserError
from shards.readers import READERS, plain
from shards.text.files.inputs import expand_inputs
from shards.text.files.splits import TEST, TRAIN
from shards.text.sentences import split_sentences
from tests.shards.sets import read, texts_of
from tests.shards.writers import (
    COMPRESSORS,
    DOCUMENTS,
    FORMS,
    delimited,
    dump,
    json_lines,
    page,
    parquet,
    tar,
)  # fmt: skip

STORY = [f"On day {n} the old keeper climbed the long stair and lit the lamp again for the boats." for n in range(12)]


def wrapped(sentences):
    return textwrap.fill(" ".join(sentences), 70)


def gutenberg(body):
    mark = "*** {} OF THE PROJECT GUTENBERG EBOOK LAMPS ***"
    return (
        f"This ebook is free. Copy it.\n\n{mark.format('START')}\n\n{body}\n\n{mark.format('END')}\nA licence. "
        "It is long.\n"
    )


def responses(document):
    return [text for text, is_response in zip(document.texts, document.is_response, strict=True) if is_response]


def test_every_reader_has_a_form_here():
    assert {form.format for form in FORMS.values()} | {"book", "markdown", "wikitext"} == set(READERS)


@pytest.mark.parametrize("form", FORMS)
def test_format_and_compression_are_told_from_the_content(saved, form):
    for compress in (bytes, *COMPRESSORS.values()):
        name, documents, stats = read(saved(compress(FORMS[form].content())))
        assert name == FORMS[form].format
        assert [(d.kind, d.texts) for d in documents] == [(FORMS[form].kind, texts) for texts in DOCUMENTS]
        assert [list(d.parents) for d in documents] == [list(range(-1, len(texts) - 1)) for texts in DOCUMENTS]
        assert (stats.read, stats.skipped) == (stats.kept, {})


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_streams_are_read_to_the_end(saved, compression):
    content, compress = FORMS["mediawiki"].content(), COMPRESSORS[compression]
    assert texts_of(saved(compress(content[:300]) + compress(content[300:]))) == DOCUMENTS


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("rows", [3, 3000])
def test_a_damaged_later_stream_is_not_taken_for_the_end(saved, compression, rows):
    compress = COMPRESSORS[compression]
    rest = compress(json_lines({"turns": ["a", str(n**9)]} for n in range(rows)).encode())
    with pytest.raises(UserError, match="damaged"):
        read(saved(compress(FORMS["turns"].content()) + b"XX" + rest[2:]))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("form", ["reddit", "mediawiki", "lines", "chat-csv", "tar", "array"])
def test_a_cut_short_archive_is_named(saved, form, compression):
    packed = COMPRESSORS[compression](FORMS[form].content())
    for length in (len(packed) // 2, len(packed) - 2):
        with pytest.raises(UserError, match=r"part\.dat is cut short"):
            read(saved(packed[:length], "part.dat"))


@pytest.mark.parametrize(
    ("form", "length"), [("mediawiki", -30), ("doc-blocks", -30), ("array", -30), ("parquet", -30), ("tar", 2048)]
)
def test_a_cut_short_file_is_named(saved, form, length):
    with pytest.raises(UserError, match=r"part\.dat is (cut short|not valid JSON)"):
        read(saved(FORMS[form].content()[:length], "part.dat"))


@pytest.mark.parametrize("damage", [b"x" * 512, bytes(512)], ids=["garbage", "zeros"])
def test_a_damaged_tar_header_is_not_taken_for_the_end(saved, damage):
    content = FORMS["tar"].content()
    with pytest.raises(UserError, match="damaged"):
        read(saved(content[:1024] + damage + content[1536:]))


def test_tar_members(saved):
    members = [
        ("a.json", b'{"licence": "none"}'),
        ("a.txt", b"One here. Two here."),
        ("J.K.txt", "Café one. Café two.".encode("latin-1")),
        ("J.R.txt", "Wide one. Wide two.".encode("utf-16")),
        ("._a.txt", b"\0\5"),
        ("b.jpg", b"\xff\xd8"),
    ]
    _, documents, stats = read(saved(tar(members)))
    assert [d.texts[0] for d in documents] == ["One here.", "Café one.", "Wide one."]
    assert stats.skipped == {"no .txt or .json member": 1}


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Lee paid $3.50 in Washington, D.C. on Jan. 5.", '"Why?" she asked.', "Nobody knew."]),
        ("en", ["안녕하세요.", "키는 1.7미터입니다!", "반가워요?"]),
        ("de", ["Er kam am 3. Mai bzw. am Tag danach.", "Dann ging er."]),
    ],
)
def test_sentences(language, sentences):
    assert split_sentences(" ".join(sentences), language) == sentences


def test_chinese_sentences_need_no_spaces():
    sentences = ["今天天气很好。", "我们去公园吧！", "他说：“走吧。”", "好吗？"]
    assert split_sentences("".join(sentences), "en") == sentences


def test_a_very_long_paragraph_keeps_its_sentences():
    sentences = [f"This is sentence number {n} of many." for n in range(3000)]
    assert split_sentences(" ".join(sentences), "en") == sentences


def test_a_book_is_unwrapped_and_loses_its_licence(saved):
    name, documents, _ = read(saved(gutenberg(f"{wrapped(STORY[:5])}\n\n{wrapped(STORY[5:])}")))
    assert (name, [d.texts for d in documents]) == ("book", [STORY])


def test_joined_books_stay_apart(saved):
    assert texts_of(saved(gutenberg(wrapped(STORY[:5])) + gutenberg(wrapped(STORY[5:])))) == [STORY[:5], STORY[5:]]


def test_hard_wrapping_is_undone_without_a_header_and_inside_a_row(saved):
    text = f"{wrapped(STORY[:5])}\n\n{wrapped(STORY[5:])}"
    assert texts_of(saved(text)) == texts_of(saved(json_lines([{"text": text}]))) == [STORY]


def test_bookcorpus_is_cut_into_documents_of_bounded_size(saved, monkeypatch):
    monkeypatch.setattr(plain, "MAX_DOCUMENT_CHARACTERS", 150)
    lines = [f"he said , `` go {n} times . ''" for n in range(20)]
    documents = texts_of(saved("\n".join(lines)))
    assert len(documents) == 4
    assert " ".join(text for texts in documents for text in texts) == " ".join(lines)


def test_prose_with_commas_is_no_table(saved):
    lines = ["Mind, body, and soul are one.", "So it is said.", "Few agree, though.", "Fewer care."]
    assert texts_of(saved("\n".join(lines))) == [lines]


def test_one_bad_byte_costs_a_book_one_line(saved):
    lines = [f"“Line {n}” is here.".encode() for n in range(40)]
    _, (document,), stats = read(saved(b"\n".join([*lines[:20], b"Bro\xffken.", *lines[20:]]), "book.txt"))
    assert len(document.texts) == 40
    assert "book.txt, line 21: not valid UTF-8" in stats.bad_lines[0]


def test_mediawiki_keeps_the_running_text_of_articles(saved):
    header = '<siteinfo><namespaces><namespace key="6">파일</namespace></namespaces></siteinfo>\n'
    markup = (
        "{{Infobox|a={{b|c}}}}\n'''Tea''' ({{IPA|ti}}) is a [[drink|hot drink]]<ref name=x>Lee, ''Tea</ref>."
        "<!-- no --> It comes from [[China]]&nbsp;&amp; [http://example.invalid India].<ref name=x/>\n"
        "== Kinds ==\n[[File:Cup.jpg|thumb|A [[cup]].]][[파일:Cup.jpg|A cup.]]\n{|\n|Green\n|}\n* Black\n"
        "Some is <small>very</small> old.\n[[Category:Drinks]]\n[[de:Tee]]"
    )
    pages = [
        page("Tea", markup),
        page("Cha", "#REDIRECT [[Tea]]", extra='<redirect title="Tea"/>'),
        page("Chai", "#redirect [[Tea]]"),
        page("Talk:Tea", "I like it. So do I.", namespace=1),
    ]
    _, (document,), stats = read(saved(dump(pages, header, version="0.8")))
    assert document.texts == ["Tea is a hot drink.", "It comes from China & India.", "Some is very old."]
    assert (document.title, stats.skipped) == ("Tea", {"redirect": 2, "not an article": 1})


@pytest.mark.timeout(60)  # In quadratic time, each takes over an hour.
@pytest.mark.parametrize("opening", ["{{a|", "<b ", "<ref>", "{|\n"])
def test_a_page_of_brackets_that_never_close_is_skipped(saved, opening):
    _, documents, stats = read(saved(dump([page("Tea", "}} />" * 9 + opening * 100_000), page("T", "It is. So.")])))
    assert (len(documents), stats.skipped) == (1, {"markup that cannot be parsed": 1})


def test_wikiextractor_titles_are_not_sentences(saved):
    stub = '<doc id="1" url="u" title="A &quot;B&quot;">\nA "B"\n\n\n</doc>\n'
    _, documents, stats = read(saved(stub + FORMS["doc-blocks"].write(DOCUMENTS)))
    assert ([d.texts for d in documents], stats.skipped) == (DOCUMENTS, {"no two whole sentences in a row": 1})


@pytest.mark.parametrize("fields", [{}, {"conversation_id": "1"}], ids=["roots-found", "roots-named"])
def test_convokit_replies_may_come_before_their_parents(saved, fields):
    rows = [("3", "2", "c"), ("2", "1", "b"), ("4", "1", "d"), ("1", None, "a"), ("5", "1", "[deleted]")]
    _, (document,), stats = read(saved(json_lines({"id": i, "reply_to": p, "text": t, **fields} for i, p, t in rows)))
    assert (document.texts, list(document.parents)) == (["a", "b", "c", "d"], [-1, 0, 1, 0])
    assert stats.skipped == {"deleted": 1}


@pytest.mark.parametrize(
    "times",
    [
        ("3", "20", "100"),
        ("2024-01-09 10:00", "2024-01-09T12:00+01:00", "2024-02-01"),
        ("31/01/2024 23:00", "1/2/2024 9:05", "01.02.24 10:00"),
        ("1/31/2024 12:10 AM", "1/31/2024 1:00 pm", "2/1/2024"),
        ("2024/1/9 9:00", "10 Jan 2024 08:00", "February 1, 2024"),
    ],
)
def test_a_chat_export_is_ordered_by_time(saved, times):
    rows = [(7, "Ann", "bye", times[2]), (8, "Bo", "alone", times[0]), (7, "Ann", "hi", times[0])]
    table = saved(delimited([("Ticket ID", "Sender", "Message", "Time"), *rows, (7, "Agent", "hello", times[1])]))
    assert texts_of(table) == [["hi", "hello", "bye"]]
    assert responses(read(table, reply_role="agent")[1][0]) == ["hello"]


def test_times_that_give_no_certain_order(saved, capsys):
    def chat(*times):
        return read(saved(delimited([("chat_id", "text", "date"), *((1, n, time) for n, time in enumerate(times))])))

    assert chat("2/3/2024", "1/4/2024")[1][0].texts == ["0", "1"]  # One reading agrees with the file.
    assert "read two ways" in next(iter(chat("2/3/2024", "1/4/2024", "1/1/2024")[2].skipped))
    assert chat("tomorrow", "today")[1][0].texts == ["0", "1"]
    assert capsys.readouterr().err.count("line 2: 'tomorrow' is no date") == 1


@pytest.mark.parametrize("form", ["reddit", "convokit", "doc-json", "documents"])
def test_json_lines_saved_as_one_array(saved, form):
    rows = [json.loads(line) for line in FORMS[form].content().splitlines()]
    assert texts_of(saved(json.dumps(rows))) == texts_of(saved(json.dumps(rows, indent=2))) == DOCUMENTS


def test_a_null_text_is_empty_and_not_bad(saved):
    assert read(saved(parquet([{"text": None}, {"text": "One. Two."}])))[2].skipped == {"fewer than two turns": 1}


def test_chat_logs_by_role(saved):
    turns = [("user", "hi"), ("system", "be kind"), ("assistant", [{"type": "text", "text": "hello"}]), ("user", "bye")]
    log = saved(json_lines([{"messages": [{"role": role, "content": content} for role, content in turns]}]))
    assert responses(read(log)[1][0]) == ["hello", "bye"]
    assert responses(read(log, reply_role="assistant")[1][0]) == ["hello"]


def test_columns_can_be_named(saved):
    table = saved("Frage,Antwort,text\nwo?,hier,Not this. Nor this.\n", "faq.csv")
    assert texts_of(table, columns="context=Frage,response=Antwort") == [["wo?", "hier"]]
    with pytest.raises(UserError, match=r"faq\.csv has no columns.*frage, antwort.*asks for 'absent'"):
        read(table, columns="text=absent")


def test_parquet_strings_may_be_unmarked_bytes(saved):
    rows = [{"text": " ".join(texts).encode()} for texts in DOCUMENTS]
    assert texts_of(saved(parquet(rows, row_group_size=2))) == DOCUMENTS


def test_json_as_python_writes_it(saved):
    line = json.dumps({"turns": ["half \ud83d", "fine"], "score": float("nan")})
    assert texts_of(saved(line)) == [["half ?", "fine"]]


def test_the_format_can_be_overridden(saved):
    path = saved(FORMS["lines"].content())
    assert texts_of(path, format="book") == [[text for texts in DOCUMENTS for text in texts]]
    with pytest.raises(UserError, match="Did you mean 'reddit'"):
        read(path, format="redit")


@pytest.mark.parametrize("name", sorted(set(READERS) - {"book", "markdown", "text"}))
def test_a_wrong_format_names_the_file(saved, name):
    with pytest.raises(UserError, match=r"story\.txt"):
        read(saved("\n".join(STORY), "story.txt"), format=name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(range(256)) * 9, "is not text"),
        ("Just words.\nMore words.\n", "line 1: not valid JSON"),
        ("{'text': 'Python. Not JSON.'}\n", "line 1: not valid JSON"),
        ('{"title": "No text"}\n', "its columns are: title"),
    ],
    ids=["empty", "binary", "prose", "python", "other-keys"],
)
def test_what_is_no_corpus_is_refused(saved, content, cause):
    with pytest.raises(UserError, match=rf"data\.jsonl.*{cause}"):
        read(saved(content, "data.jsonl"))


def test_a_hopeless_file_fails_before_its_end(saved):
    with pytest.raises(UserError, match="5,001 of 5,001 records"):
        read(saved("no JSON\n" * 50_000), format="reddit")


def test_files_folders_and_globs(saved, tmp_path):
    names = ["a/AA/wiki_00", "a/conversations.json", "b/x1.txt", "b/x2.txt", "c[1].txt", "kit/utterances.jsonl"]
    wanted = [saved("x", name) for name in names]
    for name in ("a/README.md", "a/.DS_Store", "a/__MACOSX/x", "b/y.txt", "kit/conversations.json"):
        saved("x", name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    assert expand_inputs([str(tmp_path / name) for name in ("a", "b/x*.txt", "b/x1.txt", "c[1].txt", "kit")]) == wanted
    with pytest.raises(UserError, match=r"b/z\* does not exist"):
        expand_inputs([str(tmp_path / "b/z*")])


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train-10.csv", "test.csv"),
        ("faq.csv", "validation.csv"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("train_self.txt", "valid_both.txt"),
        ("train-00000-of-00002.parquet train-00001-of-00002.parquet", "test-00000-of-00001.parquet"),
        ("a.txt b.txt c.txt d.txt test-pilot.txt the-last-train.txt", "test.txt"),
        ("a.csv b.csv c.csv train.csv", "dev.csv"),
    ],
)
def test_held_out_files_are_not_trained_on(saved, tmp_path, trained, held_out):
    training, test = [saved("x", name) for name in trained.split()], saved("x", held_out)
    for name in (str(tmp_path), f"{tmp_path}/*"):
        assert (expand_inputs([name], TRAIN), expand_inputs([name], TEST)) == (training, [test])
    assert expand_inputs([str(test), *map(str, training)], TRAIN) == [test, *training]


def test_every_page_of_a_manual_is_read(saved, tmp_path):
    pages = [saved("x", name) for name in ("README.md", "test/index.md", "train/README.md", "train/more.md")]
    saved("x", "train/figure.png")
    assert expand_inputs([str(tmp_path)], TRAIN) == pages
