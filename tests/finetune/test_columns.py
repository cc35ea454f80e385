"""A reader accounts for every column, and a refusal names its true cause."""

import json
import pickle
import re

import pytest

from finetune.config import FinetuneConfig
from finetune.data.candidates import read_candidates, read_pool
from finetune.data.examples import RowOptions, TaskOptions
from finetune.data.readers import has_random_negatives, read_examples
from finetune.data.splitting import TaskData, TrainingFile
from polyenc.cli import main
from polyenc.commands import inspect_input
from polyenc.commands.inspect_input import describe_input
from polyenc_core.errors import UserError
from shards.build.plan import survey
from shards.config import CorpusOptions
from shards.text.columns import mapping as columns
from shards.text.files.splits import TEST
from tests.finetune.bus_tables import (
    OBJECTS,
    PAIRS,
    TRIPLES,
    WITH_NEGATIVES,
    A,
    Q,
    judged,
    rows,
    sharded,
    table,
)
from tests.finetune.test_table_shapes import SHAPES_WITH_NEGATIVES
from tests.finetune.test_tasks import read
from tests.shards import sets
from tests.shards.writers import arrow, comment, delimited, json_lines, tar, workbook


def test_an_empty_column_is_named(saved):
    with pytest.raises(UserError, match=r"the response is empty in 6 of the 6 rows.*response=NAME"):
        read(saved(table("question answer notes", lambda q, a, _: (q, "", a))))


def test_a_second_column_of_one_name_is_reported(saved, capsys):
    assert read(saved(table("question answer answer", lambda *triple: triple))) == PAIRS
    assert "not used: 3" in capsys.readouterr().err


HARMLESS = {
    "votes": (table("question answer score", lambda q, a, _: (q, a, Q.index(q) ** 3 - 1)), "score"),
    "topics": (table("Q A label", lambda q, a, _: (q, a, Q.index(q) // 2)), "label"),
    "named topics": (table("Q A label", lambda q, a, _: (q, a, "bus" + q[12])), "label"),
    "high scores": (table("q a score", lambda q, a, _: (q, a, 0.9 + Q.index(q) / 100)), "score"),
    "one instruction": (rows(lambda q, a, _: {"instruction": "Help.", "input": q, "output": a}), "instruction"),
    "one prompt": (rows(lambda q, a, _: {"prompt": "Help.", "question": q, "answer": a}), "prompt"),
    "a flag": (table("q a flag", lambda q, a, _: (q, a, Q.index(q) % 2)), "flag"),
    "a link": (table("q a parent_id", lambda q, a, _: (q, a, 7)), "parent_id"),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_harmless_column_is_listed_without_a_warning(saved, capsys, kind):
    content, name = HARMLESS[kind]
    assert read(saved(content)) == PAIRS
    assert capsys.readouterr().err.endswith(f"not used: {name}\n")


DOUBTFUL = {
    "scores": (judged("query answer score", 0.9, 0.0), "the column score"),
    "scores of 0 and 1": (judged("query answer score", 1, 0), "the column score"),
    "grades": (judged("query answer relevance", 3, 0), "the column relevance"),
    "an unknown name": (judged("query answer richtig", 1, 0), "the column richtig"),
    "a typing error": (judged("query answer label", 1, 0) + "x,y,1\nx,z,o\n", "the column label"),
    "inference": (table("q a label", lambda q, a, _: (q, a, "entailment" if "1" in q else "neutral")), "label:VALUE"),
    "two topics": (table("Q A label", lambda q, a, _: (q, a, Q.index(q) % 2)), "label=none"),
    "one topic": (table("Q A label", lambda q, a, _: (q, a, 0)), "label=none"),
    "unknown words": (table("q a correct", lambda q, a, _: (q, a, "da" if "1" in q else "ne")), "the column correct"),
    "marks": (table("q a approved", lambda q, a, _: (q, a, "x" * ("1" in q))), "label=approved:x"),
    "two contexts": (rows(lambda q, a, w: {"context": w, "question": q, "answer": a}), "context and question"),
    "two responses": (rows(lambda q, a, w: {"question": q, "answer": a, "output": w}), "answer and output"),
    "a link without ids": (table("nr in_reply_to text", lambda q, a, _: (q[12], 2, a)), "reply link.*id=nr"),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_a_doubtful_column_stops_finetune_and_the_plan_of_a_build(saved, kind):
    content, message = DOUBTFUL[kind]
    path = saved(content)
    for command in (lambda: read(path), lambda: survey([str(path)], CorpusOptions())):
        with pytest.raises(UserError, match=message) as error:
            command()
        assert "--columns" in str(error.value)


def test_a_label_is_found_wherever_it_first_shows(saved, monkeypatch):
    monkeypatch.setattr(columns, "SAMPLE_ROWS", 3)
    right = [{"q": f"q{n}", "a": f"a{n}"} for n in range(60)]
    assert len(sharded(saved(json_lines([*right, {"q": "q0", "a": "no", "label": False}])))) == 60
    wrong_first = json_lines([*({**row, "label": 0} for row in right), {"q": "q0", "a": "yes", "label": 1}])
    assert sharded(saved(wrong_first)) == [("q0", "yes")]


def test_labels_in_other_readers(saved):
    members = [(f"{n}.json", json.dumps({"q": "q", "a": f"a{n}", "label": n}).encode()) for n in range(2)]
    assert sharded(saved(tar(members))) == [("q", "a1")]
    assert sharded(saved("chat_id,text,label\n1,hi,\n1,go away,0\n1,sorry,1\n")) == [("go away", "sorry")]
    assert sharded(saved("id,parent_id,text,label\n1,,hi,\n2,1,go away,0\n3,1,hello,1\n")) == [("hi", "hello")]
    ubuntu = saved("Context,Utterance,Label\na __eou__ __eot__ b __eou__ __eot__,yes __eou__,1\nc __eou__,no,0\n")
    assert sharded(ubuntu) == [("b", "yes")]
    assert has_random_negatives(str(ubuntu), TaskOptions())
    assert sharded(saved("text,label\nIt is bad. Stay away.,0\nGood.,1\n")) == [("It is bad.", "Stay away.")]
    assert len(read(saved(judged("q a label", 1, 0)), columns="label=none")) == 12


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (delimited(TRIPLES, delimiter="\t"), WITH_NEGATIVES),
        (judged("", 1, 0), WITH_NEGATIVES),
        (workbook((n, q, a) for n, (q, a, _) in enumerate(TRIPLES)), PAIRS),
        (judged("query answer score", 0.9, 0), WITH_NEGATIVES),
        (rows(lambda q, a, w: {"context": w, "question": q, "answer": a}), PAIRS),
    ],
    ids=["triples", "labelled", "numbered", "scored", "passage"],
)
def test_following_the_advice_loses_nothing(saved, content, expected):
    with pytest.raises(UserError) as error:
        read(saved(content))
    assert read(saved(content), columns=re.search(r"--columns (\S+?)[.,]?(\s|$)", str(error.value))[1]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (delimited([["", "text_left", "text_right"], [0, Q[0], A[0]]]), "its columns are: text_left, text_right"),
        (json.dumps({"version": 1, "data": [{"title": "t"}]}, indent=1), "the rows under data have: title"),
        ('{\n "data": [\n  {"q": "q", "a": "a"}', "is not valid JSON.*premature"),
        ("text:hi    labels:hello    episode_done:True\n", "line 1: .*needs tabs"),
        ("q,a,negatives\nq,a,['x' ... 'y']\n", "line 2: a list was shortened"),
        ("q,a,label\nq,a,1\nq,b,0\nq,c,\n", "line 4: the label is empty"),
        ("It rained, and rained, all day.\nThen it stopped.\nWell, nearly.\n", "it is plain text"),
    ],
)
def test_a_message_names_the_true_cause(saved, content, cause):
    with pytest.raises(UserError, match=cause):
        read(saved(content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps([" ".join(A)] * 9), "is not text"),
        (b"%PDF-1.4\n" + " ".join(A).encode(), "is not text"),
        ("2 your persona: i like buses.\n3 hi\thello\n", "--format convai2"),
        ("# Buses\ntext:hi\tlabels:hello\ntext:bye\tlabels:see you\n", "--format parlai"),
        ("".join(f"Q: {q}\nA: {a}\n\n" for q, a, _ in TRIPLES), "12 of its first 12 lines begin with a speaker"),
        (judged("", 1, 0, delimiter="\t"), "context=1,response=2,label=3"),
        ("".join(f"Human: {q}\nAssistant: {a}\n\n" for q, a, _ in TRIPLES), "begin with a speaker"),
        ("".join(f"L{n} +++$+++ u0 +++$+++ {a}\n" for n, a in enumerate(A)), "mostly code"),
        (delimited(TRIPLES, delimiter="\t"), "a table of 3 columns"),
        ("<posts>\n" + "".join(f'<row Body="{a}" />\n' for a in A), "markup"),
    ],
    ids=["pickle", "pdf", "convai2", "parlai", "faq", "labelled", "transcript", "cornell", "tabs", "xml"],
)
def test_what_is_no_prose_is_not_sharded_as_prose(saved, content, cause):
    with pytest.raises(UserError, match=cause):
        sharded(saved(content))
    if isinstance(content, str):
        assert sharded(saved(content), format="text")


def test_stray_quotation_marks(saved, capsys):
    lines = [("Who?", '"Early, says the sign.'), ('"Stop, he said.', "Why?"), ("How wide?", 'It is 27"')]
    unquoted = "q\ta\n" + "".join(f"{q}\t{a}\n" for q, a in lines)
    assert read(saved(unquoted)) == [([q], [a], []) for q, a in lines]
    quoted = delimited([("q", "a"), ("one\ntwo", "three\n\nfour"), ("five", 'a "six"\nseven')], delimiter="\t")
    assert read(saved(quoted)) == [(["one two"], ["three four"], []), (["five"], ['a "six" seven'], [])]
    assert "warning" not in capsys.readouterr().err
    caught = 'q,a\nWho?,"Early\nWhy?,Because\nHow wide?,27"\n'
    with pytest.raises(UserError, match="enclose lines 2 to 4, which look like rows; remove the marks"):
        read(saved(caught))
    assert len(read(saved(caught.replace('"', "")))) == 3


def test_a_row_of_very_many_cells(saved):
    assert read(saved("q,a\nhi,hello" + "," * 20_000 + "\n")) == [(["hi"], ["hello"], [])]
    with pytest.raises(UserError, match="line 2: it has 20,002 cells"):
        read(saved("q,a\nhi,hello" + ",x" * 20_000 + "\n"))


def test_chats_that_run_newest_first(saved, capsys):
    def talks(*lines):
        return sets.texts_of(saved(delimited([("chat_id", "time", "text"), *lines])))

    late, early = "3/14/2024 10:12", "3/14/2024 10:10"
    tied = [(1, late, "d"), (1, late, "c"), (1, early, "b"), (1, early, "a"), (2, early, "y"), (2, early, "x")]
    assert talks(*tied) == [["a", "b", "c", "d"], ["x", "y"]]
    assert talks((1, late, "c"), (1, "", "b"), (1, early, "a")) == [["a", "b", "c"]]
    assert "line 3: the time is missing" in capsys.readouterr().err
    assert talks(*((1, f"Tue Oct 10 10:0{n}:00 +0000 2017", n) for n in (1, 0, 2))) == [["0", "1", "2"]]


def test_reddit_parents_as_numbers(saved):
    lines = [comment("k0a", None, "p", "one", parent_id=None), comment("k0b", None, "p", "two", parent_id=25930)]
    assert int("k0a", 36) == 25930
    assert sharded(saved(json_lines(lines))) == [("one", "two")]


def test_a_tar_whose_metadata_lies_apart(saved):
    members = [
        ("0.json", b'{"by": "x"}'),
        ("1.json", b'{"by": "y"}'),
        ("0.txt", b"It is. So."),
        ("1.txt", b"We go. On."),
    ]
    _, documents, stats = sets.read(saved(tar(members)))
    assert (len(documents), stats.skipped) == (2, {})


def test_parlai_without_episode_done(saved):
    lines = "text:a\tlabels:b\tepisode_end:True\ntext:c\tlabels:d\tepisode_end:True\n"
    with pytest.raises(UserError, match="has episode_done:True"):
        read(saved(lines))
    assert read(saved(lines.replace("_end", "_done"))) == [(["a"], ["b"], []), (["c"], ["d"], [])]


def _personachat(saved):
    def dialogues(triples):
        return [{"personality": [], "utterances": [{"history": [q], "candidates": [w, a]}]} for q, a, w in triples]

    return saved(json.dumps({"train": dialogues(TRIPLES[:4]), "valid": dialogues(TRIPLES[4:])}))


def _saved_dataset(saved):
    for split, part in (("train", TRIPLES[:4]), ("validation", TRIPLES[4:])):
        saved(arrow([{"q": q, "a": a, "negative": w} for q, a, w in part]), f"set/{split}/data-00000-of-00001.arrow")
        saved(arrow(OBJECTS), f"set/{split}/cache-1.arrow")
        saved("{}", f"set/{split}/state.json")
    return saved('{"splits": ["train", "validation"]}', "set/dataset_dict.json").parent


def _beir(saved):
    for split, numbers in (("train", range(4)), ("dev", range(4, 6))):
        lines = "".join(f"q{n}\td{n}\t2\nq{n}\td{(n + 1) % 6}\t0\n" for n in numbers)
        saved(f"query-id\tcorpus-id\tscore\n{lines}", f"set/qrels/{split}.tsv")
    saved(json_lines({"_id": f"q{n}", "text": q} for n, q in enumerate(Q)), "set/queries.jsonl")
    documents = json_lines({"_id": f"d{n}", "title": "", "text": a} for n, a in enumerate(A))
    return saved(documents, "set/corpus.jsonl").parent


def _folder(saved):
    for split, part in (("train", TRIPLES[:4]), ("dev", TRIPLES[4:])):
        path = saved(delimited([("q", "a", "negative"), *part]), f"set/{split}/part.csv")
    return path.parent.parent


def _tabs(saved):
    header = [("q", "a", "negative")]
    return saved(workbook([], validation=header + TRIPLES[4:], train=header + TRIPLES[:4]))


@pytest.mark.parametrize("write", [_personachat, _saved_dataset, _beir, _tabs, _folder])
def test_splits_stay_apart(saved, capsys, write):
    path = write(saved)
    assert read(path) == WITH_NEGATIVES[:4]
    assert "read train, and not " in capsys.readouterr().err
    assert [example.context[0] for example in read_examples(str(path), TaskOptions(), TEST)] == Q[4:]
    data = TaskData.split(TrainingFile.read(config := FinetuneConfig.build({"train": str(path)})), config)
    assert (len(data.train), len(data.valid)) == (4, 2)
    assert describe_input(path, {})["examples"] == 4


def test_candidates_account_for_their_columns(saved, capsys):
    def candidates(path, **options):
        return list(read_candidates(str(path), RowOptions.build(options)).values())

    german = saved(table("Frage Antwort", lambda q, a, _: (q, a), delimiter="\t"), "faq.txt")
    with pytest.raises(UserError, match=r"frage, antwort.*--columns text=NAME"):
        candidates(german)
    assert candidates(german, columns="text=2") == A
    assert "columns text=antwort; not used: frage" in capsys.readouterr().err
    assert read_pool(TaskOptions(candidates=str(german), columns="context=Frage,response=Antwort"))[0] == A
    assert candidates(saved(json.dumps(A))) == A
    assert candidates(saved(SHAPES_WITH_NEGATIVES["preferences, hh-rlhf"][0])) == A
    assert read_candidates(str(_beir(saved)), RowOptions()) == {f"d{n}": a for n, a in enumerate(A)}


def test_inspect_counts_the_whole_file(saved, monkeypatch):
    def counts(content):
        found = describe_input(saved(content), {})
        return [found[key] for key in ("examples", "responses", "negatives", "pairs")], found

    numbers, found = counts(judged("question answer label note", 1, 0))
    assert (numbers, found["counted"]) == ([6, 6, 6, 6], "the whole file")
    assert found["columns"] == {
        "used": {"question": "context", "answer": "response", "label": "label"},
        "unused": ["note"],
    }
    assert counts(table("text category", lambda q, *_: (q, (q[12] < "3" and "early") or "late")))[0] == [6, 6, 0, 6]
    assert counts(" ".join(A))[0] == [None, None, None, 5]
    numbers, found = counts("q,a\nx,y\nx,y\n,lonely\n")
    assert (numbers, "line 4" in found["refused"]["finetune"]) == ([None, None, None, 1], True)
    monkeypatch.setattr(inspect_input, "COUNTED_CHARACTERS", 50)
    assert counts(json_lines(OBJECTS))[1]["counted"] == "the first 50 characters"


def test_inspect_counts_a_folder_of_several_formats(saved):
    for name in ("a", "b"):
        saved(f"chat_id,text\n1,hi {name}\n1,hello\n", f"inputs/{name}.csv")
    found = describe_input(saved("# Buses\n\nIt came. It left.", "inputs/page.md").parent, {})
    assert (found["format"], found["pairs"]) == ("chat, markdown", 3)


def test_a_markdown_page_is_one_candidate(saved):
    saved("---\ntitle: Fares\nweight: 1\n---\nA ride\ncosts [little](fares.md).\n\n```\nfare 2\n```\n", "help/a.md")
    page = saved("# Hours\n\n| Question | Answer |\n|---|---|\n| When? | At six. |\n", "help/b.md")
    found = read_candidates(str(page.parent), RowOptions(), fields=["title", "path"])
    assert list(found.values()) == ["Fares\nA ride costs little.", "Hours\nQuestion; Answer\nWhen?; At six."]
    assert found[1].fields == {"title": "Hours", "path": str(page)}


def test_inspect_counts_a_plain_folder_of_inputs(saved, capsys):
    for name in "ab":
        path = saved(json.dumps({"turns": [f"hi {name}", "hello", "bye"]}) + "\n", f"chats/{name}.jsonl")
    assert main(["inspect", str(path.parent), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["examples"] == 4
