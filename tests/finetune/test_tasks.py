import csv
import io
import json
import unicodedata

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from finetune.data.candidates import read_candidates
from finetune.data.example_set import ExampleSet
from finetune.data.examples import Example, RowOptions, TaskOptions
from finetune.data.readers import TASK_READERS, detect_task_format, read_examples
from finetune.data.readers.pairs import write_native
from finetune.ragged import save_arrays
from polyenc_core.errors import UserError
from shards.text.files.inputs import InputFile
from shards.text.options import clean_text
from tests.corpora import write_lines


def read(path, **options):
    return [(e.context, e.responses, e.negatives) for e in read_examples(str(path), TaskOptions.build(options))]


def saved(folder, text, name="task.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def dstc7(name, turns, options, right=None):
    item = {
        "example-id": name,
        "messages-so-far": [{"speaker": "participant_1", "utterance": turn} for turn in turns],
        "options-for-next": [{"candidate-id": text.upper(), "utterance": text} for text in options],
    }
    return (
        item
        if right is None
        else {**item, "options-for-correct-answers": [{"candidate-id": t.upper(), "utterance": t} for t in right]}
    )


FILES = {
    "convai2": (
        "1 your persona: i like café.\n2 __SILENCE__\thello\t\tno|hello\n3 and you?\tfine\t\tbad|worse|fine\n1 "
        "new\tstart\n",
        [
            (["your persona: i like café."], ["hello"], ["no"]),
            (["your persona: i like café.", "hello", "and you?"], ["fine"], ["bad", "worse"]),
            (["new"], ["start"], []),
        ],
    ),
    "parlai": (
        "text:café\\nat 10:30?\tlabels:a__PIPE__b|yes\tlabel_candidates:no|yes|a__PIPE__b\n"
        "text:good\tlabels:bye\tepisode_done:True\ntext:new\tlabels:start\n",
        [
            (["café", "at 10:30?"], ["a|b", "yes"], ["no"]),
            (["café", "at 10:30?", "a|b", "good"], ["bye"], []),
            (["new"], ["start"], []),
        ],
    ),
    "dstc7": (
        json.dumps(
            [dstc7(0, ["café", "b"], ["x", "y", "z"], ["y", "z"]), dstc7(1, ["c"], ["x", "y"], [])],
            indent=1,
            ensure_ascii=False,
        ),
        [(["café", "b"], ["y", "z"], ["x"]), (["c"], [], ["x", "y"])],
    ),
    "ubuntu": (
        'Context,Utterance,Label\n"café __eou__ b, c __eou__ __eot__ d __eou__ __eot__ ",yes __eou__,1.0\nother '
        "__eou__ __eot__,wrong __eou__,0.0\n",
        [(["café b, c", "d"], ["yes"], []), (["other"], [], ["wrong"])],
    ),
    "labelled-tsv": (
        "0\tcafé\tb\tno\n1\tcafé\tb\tyes\n1\tcafé\tb\tsure\n0\tc\tnever\n",
        [(["café", "b"], ["yes", "sure"], ["no"]), (["c"], [], ["never"])],
    ),
    "pairs": (
        '{"context": "café", "response": 42}\n{"context": ["a", "b"], "response": "c", "candidates": ["c", "d", '
        '"c "]}\n',
        [(["café"], ["42"], []), (["a", "b"], ["c"], ["d"])],
    ),
    "conversations": ('{"turns": ["café", "b", "c"]}\n', [(["café"], ["b"], []), (["café", "b"], ["c"], [])]),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Latin-1": lambda text: text.encode("latin-1"),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_told_from_its_content_however_it_was_saved(tmp_path, name):
    text, expected = FILES[name]
    for saving, encode in SAVINGS.items():
        (tmp_path / "data").write_bytes(encode(text))
        assert detect_task_format(InputFile(tmp_path / "data", TaskOptions())) == name, saving
        assert read(tmp_path / "data") == expected, saving


def test_real_samples(samples):
    valid = read(samples / "convai2/valid_self_original.txt")
    assert len(valid) == 7801
    assert {len(responses) for _, responses, _ in valid} == {1}
    assert {len(negatives) for _, _, negatives in valid} <= {18, 19}
    assert len(read(samples / "convai2/valid_both_original_no_cands.txt")) == 7801
    with (samples / "ubuntu-v2/valid.csv").open() as file:
        truths = [" ".join(row[1].replace("__eou__", " ").split()) for row in list(csv.reader(file))[1:]]
    assert [responses[0] for _, responses, _ in read(samples / "ubuntu-v2/valid.csv")] == truths
    assert len(read(samples / "ubuntu-v2/train.csv")) == 99
    assert len(read(samples / "ecommerce/test.tsv")) == 100
    assert len(read(samples / "korean-chat/ChatbotData.csv")) == 11_823


PAIRS = [("배송은 언제 되나요?", "내일; 도착합니다,\n고객님"), ("가격은 얼마인가요?", 1200)]
EXPECTED = [(["배송은 언제 되나요?"], ["내일; 도착합니다, 고객님"], []), (["가격은 얼마인가요?"], ["1200"], [])]


def test_a_users_pairs_as_spreadsheets_save_them(tmp_path):
    for delimiter, encoding, header in [
        (",", "utf-8-sig", ["Q", "A"]),
        (";", "cp949", [" Question", "ANSWER "]),
        ("\t", "utf-16", ["query", "positive"]),
    ]:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([["Our FAQ"], [], header, *PAIRS])
        assert read(saved(tmp_path, text.getvalue(), "faq.csv", encoding)) == EXPECTED
    book = openpyxl.Workbook()
    for row in [["Our FAQ"], ["Frage", "Antwort"], *PAIRS]:
        book.active.append(row)
    book.save(tmp_path / "faq.xlsx")
    assert read(tmp_path / "faq.xlsx", columns="context=Frage,response=Antwort") == EXPECTED
    with pytest.raises(UserError, match=r"faq.xlsx has no columns.*frage, antwort.*--columns"):
        read(tmp_path / "faq.xlsx")
    parquet.write_table(
        pyarrow.table({"query": ["q"], "positive": ["a"], "negative_1": ["x"], "negative_2": ["y"]}),
        tmp_path / "t.parquet",
    )
    assert read(tmp_path / "t.parquet") == [(["q"], ["a"], ["x", "y"])]


def test_reply_role_and_redact(tmp_path):
    chat = saved(
        tmp_path,
        "conversation_id,speaker,text\n1,user,hi a@b.c\n2,user,yo\n1,Agent,hello\n1,user,bye\n2,agent,hey\n",
        "chat.csv",
    )
    assert read(chat, reply_role="agent", redact=[r"\S+@\S+"]) == [(["hi"], ["hello"], []), (["yo"], ["hey"], [])]
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    assert read(write_lines(tmp_path / "m.jsonl", [{"messages": messages}]), reply_role="assistant") == [
        (["system", "user"], ["assistant"], [])
    ]
    with pytest.raises(UserError, match="--reply-role"):
        read(chat, reply_role="nobody")


def test_dstc7_answers_are_joined_by_id(tmp_path):
    test = saved(
        tmp_path, json.dumps([dstc7(7, ["a"], ["x", "y", "z"]), dstc7(8, ["b"], ["x", "y"]), dstc7(9, ["c"], [])])
    )
    answers = saved(tmp_path, "9\tP\tfrom the pool\n8\tNONE\tNone\n7\tX,Z\tx\n", "answers.tsv")
    assert read(test, answers=str(answers)) == [
        (["a"], ["x", "z"], ["y"]),
        (["b"], [], ["x", "y"]),
        (["c"], ["from the pool"], []),
    ]
    with pytest.raises(UserError, match="--answers"):
        read(test)


def test_article_search_removes_the_query_from_its_article(tmp_path, samples):
    articles = saved(
        tmp_path, "Cat\tIt purrs.\tIt sleeps.\tIt eats.\nDog\tIt barks.\tIt runs.\nStub\tOne.\nOx\tA.\tB.\tC.\tD.\n"
    )
    found = read(articles)
    assert found == read(articles, format="starspace")
    (query,), (article,), _ = found[0]
    assert article == " ".join(text for text in ["Cat", "It purrs.", "It sleeps.", "It eats."] if text != query)
    assert len(found) == 3
    real = read(samples / "wikipedia/korean")
    assert len(real) > 20
    assert sum(context[0] in responses[0] for context, responses, _ in real) <= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("Q,A\nfine,ok\n,lonely\n", "line 3: the context is empty. Fix or remove"),
        ('{"context": "a", "response": "b"}\n{"context": [" "], "response": "b"}\n', "line 2: the context is empty"),
        ('{"context": "a", "response": "b", "candidates": ["c", "d"]}\n', "line 1: the right answer 'b' is not among"),
        ('{"context": "a", "response": "b"}\n{"context": "a", \n', "line 2: not valid JSON"),
        ('{"context": "a", "response": "b"}\n{"context": "a"}\n', "line 2: the response is empty"),
        ("1 hi\tyes\t\tno|never\n", "line 1: the right answer 'yes' is not among"),
        ("Frage\tAntwort\tThema\na\tb\tc\nd\te\n", "has no columns.*--columns"),
        ("context,response,label\na,b,7\n", r"the column label \(7\).*label=none"),
    ],
)
def test_bad_input_names_file_line_and_cure(tmp_path, text, message):
    with pytest.raises(UserError, match=f"task.txt.*{message}"):
        read(saved(tmp_path, text))


def test_bad_rows_are_skipped_and_counted_on_request(tmp_path, capsys):
    assert read(saved(tmp_path, "Q,A\nfine,ok\nlonely,\n"), skip_bad_rows=True) == [(["fine"], ["ok"], [])]
    assert "line 3" in capsys.readouterr().err


def test_candidate_files(tmp_path):
    def candidates(text, name="c.txt", min_count=1, **options):
        return read_candidates(str(saved(tmp_path, text, name)), RowOptions.build(options), min_count)

    assert candidates("answer\nyes, text\n\nanswer \nb\n") == {0: "answer", 1: "yes, text", 2: "b"}
    assert candidates("a\nb\na\n", min_count=2) == {0: "a"}
    assert candidates("X1\tone\nX2\ttwo\n") == {"X1": "one", "X2": "two"}
    assert candidates('{"id": 7, "text": "a"}\n{"id": "k", "text": "b"}\n{"text": "c"}\n') == {
        7: "a",
        "k": "b",
        "#2": "c",
    }
    assert candidates('ID;Question;Answer\n007;q;"two\nlines"\n', "faq.csv") == {"007": "two\nlines"}
    assert candidates("Nr,Antwort\n1,ja\n", "faq.csv", columns="id=Nr,text=Antwort") == {"1": "ja"}
    assert set(candidates(FILES["convai2"][0]).values()) == {"hello", "no", "fine", "bad", "worse", "start"}
    assert list(candidates(FILES["conversations"][0]).values()) == ["b", "c"]
    with pytest.raises(UserError, match="line 2: the id 1 already belongs"):
        candidates('{"id": 1, "text": "a"}\n{"id": 1, "text": "b"}\n')
    with pytest.raises(UserError, match="no columns"):
        candidates("Nr,Antwort\n1,ja\n", "faq.csv")


TEXT = st.text(min_size=1, max_size=12).map(clean_text).filter(bool)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.lists(TEXT, min_size=1, max_size=3),
            st.lists(TEXT, min_size=2, max_size=4, unique=True),
            st.integers(0, 2),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_native_files_and_stored_examples_round_trip(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("trip")
    expected = [(context, texts[:right], texts[right:]) for context, texts, right in rows]
    write_native([Example(*row) for row in expected], folder / "task.jsonl")
    save_arrays(ExampleSet.of(read_examples(str(folder / "task.jsonl"), TaskOptions())), folder)
    stored = ExampleSet.open(folder)
    assert [(e.context, e.responses, e.negatives) for e in map(stored.example, range(len(stored)))] == expected


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([text for text, _ in FILES.values()]),
    st.lists(
        st.tuples(
            st.integers(0, 400),
            st.integers(0, 12),
            st.sampled_from(["", "\t", "\n", '"', "|", ",", "null", "[]", "{}", "1", "\0", "true"]),
        ),
        max_size=4,
    ),
    st.sampled_from([None, None, None, *TASK_READERS]),
)
def test_damaged_files_give_examples_or_our_own_error(tmp_path_factory, text, edits, name):
    for place, length, insert in edits:
        place %= len(text) + 1
        text = text[:place] + insert + text[place + length :]
    path = saved(tmp_path_factory.getbasetemp(), text)
    for reader in (lambda: read(path, format=name), lambda: read_candidates(str(path), RowOptions(format=name))):
        try:
            assert reader()
        except UserError as error:
            assert "task.txt" in str(error)


def test_redaction_covers_the_ids_of_examples_and_keeps_them_apart(tmp_path):
    names = ["ann@x.org", "bo@x.org", "ann@x.org", "row 7", "#0"]
    path = write_lines(tmp_path / "ids.jsonl", [{"id": name, "context": "hi", "response": "yo"} for name in names])
    found = [example.id for example in read_examples(str(path), TaskOptions(redact=[r"\S+@\S+"]))]
    assert found == ["#0", "#1", "#0", "row 7", "#0#"]
