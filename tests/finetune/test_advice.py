"""What is in no known format is refused, and doing as the refusal says gives the right result."""

import itertools
import json
import re

import pytest

from finetune.data.candidates import read_candidates
from finetune.data.examples import RowOptions
from polyenc_core.errors import UserError
from tests.finetune.bus_tables import PAIRS, TRIPLES, WITH_NEGATIVES, A, Q, rows, sharded, table
from tests.finetune.test_tasks import read
from tests.shards.writers import json_lines

TALK = [text for q, a, _ in TRIPLES for text in (q, a)]
SHARDED = list(zip(Q, A, strict=True))


def refusal(command, path, **options):
    with pytest.raises(UserError) as error:
        command(path, **options)
    return str(error.value)


def advised_columns(message):
    return re.findall(r"--columns (\S+?)[.,]?(?:\s|$)", message)


def converted(message, values, number=0):
    """JSON Lines with the keys of the message's example."""
    keys = json.loads(re.findall(r"\{.*?\}", message.partition("JSON Lines")[2])[number])
    return json_lines(dict(zip(keys, cells, strict=True)) for cells in values)


def lines(template):
    return "".join(template.format(n=n, name="ab"[n % 2] + "ee", text=text) for n, text in enumerate(TALK))


BODY = "\n".join(A * 9)
NO_PROSE = {
    "IRC": (lines("[09:{n:02}] <{name}> {text}\n"), "a time"),
    "IRC without times": (lines("<{name}> {text}\n"), "markup"),
    "syslog": (lines("Mar  2 10:{n:02}:00 desk buses[7]: {text}\n"), "a time"),
    "WhatsApp": (lines("02/03/2024, 10:{n:02} - {name}: {text}\n"), "a time"),
    "KakaoTalk": (lines("[철수] [오후 3:{n:02}] {text}\n"), "a time"),
    "subtitles": (lines("{n}\n00:00:{n:02},000 --> 00:00:{n:02},900\n{text}\n\n"), "lines"),
    "transcript": (lines("{name}: {text}\n"), "a speaker"),
    "mbox": (f"From ann at example.org  Mon Mar  2\nFrom: ann at example.org\nSubject: Buses\n\n{BODY}", "a mail"),
    "one mail": (f"Date: Monday\nFrom: ann@example.org\nTo: desk@example.org\n\n{BODY}", "a mail"),
    "HTML": (f"<!DOCTYPE html>\n<p>\n{BODY}", "markup"),
    "LaTeX": (lines("\\section{{Bus {n}}}\n{text}\n"), "markup"),
    "reStructuredText": (lines(".. _bus{n}:\n\n{text}\n\n"), "markup"),
    "YAML": (lines("- id: {n}\n  text: {text}\n"), "a key"),
    "a script": ("# Buses\n\nimport os\n\n" + lines("bus{n} = due({n})\n"), "code"),
    "words": ("\n".join(f"word{'s' * n}" for n in range(60)), "no sentences"),
}


@pytest.mark.parametrize("kind", NO_PROSE)
def test_logs_mail_and_markup(saved, kind):
    content, cause = NO_PROSE[kind]
    message = refusal(sharded, saved(content))
    assert re.search(f"not a known format, and is no prose: [^.]*{cause}", message)
    assert sharded(saved(content), format=re.findall(r"--format (\w+)", message)[-1])
    assert sharded(saved(converted(message, [[f"{q} {a}"] for q, a, _ in TRIPLES]))) == SHARDED
    assert sharded(saved(converted(message, [[TALK]], 1))) == list(itertools.pairwise(TALK))


@pytest.mark.parametrize(
    "content",
    [
        "".join(f"Intro\n\n## Bus {q[12]}\n\n" * (q == Q[0]) + f"## Due\n\n{q} {a}\n\n" for q, a, _ in TRIPLES),
        "".join(f"{2 - (q > Q[0])} {q}\t{a}\n" for q, a, _ in TRIPLES),
        "\n".join(["comment:buses", *(f"text:{q}\tlabels:{a}\tepisode_done:True" for q, a, _ in TRIPLES)]),
    ],
    ids=["markdown", "convai2", "parlai"],
)
def test_a_format_that_is_advised(saved, content):
    advised = re.search(r"--format (\w+)", refusal(sharded, saved(content)))[1]
    assert advised != "text" and set(sharded(saved(content), format=advised)) >= set(SHARDED)


def tree(q, a, _):
    return {"text": q, "labels": None, "replies": [{"text": a, "labels": None, "replies": []}]}


def test_replies_inside_replies(saved):
    for command, expected in ((read, PAIRS), (sharded, SHARDED)):
        message = refusal(command, saved(rows(tree)))
        assert "is not a known format" in message
        messages = [cells for q, a, _ in TRIPLES for cells in ((q, None, q), (a, q, a))]
        assert command(saved(converted(message, messages))) == expected


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"data": [{"text": q[:4]}, {"text": q[4:]}], "count": n % 2} for n, q in enumerate(Q)], indent=1),
        json.dumps({"name": "due", "responses": [{"messages": [{"speech": A[0]}]}]}, indent=1),
        json.dumps({"data": [{"title": "Buses", "paragraphs": [{"qas": [{"question": q}]}]} for q in Q]}),
        json.dumps({f"topic {n}": [{"q": "q", "a": "a"}] for n in range(60)}),
    ],
    ids=["phrases in parts", "an intent", "SQuAD", "very many lists"],
)
def test_texts_inside_objects(saved, content):
    for command, expected in ((read, PAIRS), (sharded, SHARDED)):
        message = refusal(command, saved(content))
        assert "is not a known format" in message and "--columns" not in message
        assert command(saved(converted(message, SHARDED))) == expected


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (rows(lambda q, a, w: {"question": q, "choices": [w, a], "answer": 1}), None),
        (table("question A B C answer", lambda q, a, w: (q, w, a, w, "B")), None),
        (rows(lambda q, a, w: {"article": q, "options": [w, a], "answers": "B"}), "context=article,response=answers"),
    ],
    ids=["list", "columns", "named"],
)
def test_the_letter_of_a_choice_is_no_response(saved, content, named):
    message = refusal(read, saved(content), columns=named)
    assert "only points to the right choice" in message
    assert read(saved(converted(message, [(q, a, [w, a]) for q, a, w in TRIPLES]))) == WITH_NEGATIVES


def test_a_digit_that_is_among_the_choices_is_a_response(saved):
    sums = [{"question": f"{n} + 1?", "options": ["0", str(n + 1)], "answer": str(n + 1)} for n in range(2)]
    assert [responses for _, responses, _ in read(saved(json_lines(sums)))] == [["1"], ["2"]]


def test_messages_without_a_conversation(saved):
    path = saved(json.dumps([{"user": "AB"[n % 2], "text": f"Well. {text}"} for n, text in enumerate(TALK)], indent=1))
    one_chat, _, as_prose = advised_columns(refusal(sharded, path))
    assert sharded(path, columns=one_chat) == list(itertools.pairwise(f"Well. {text}" for text in TALK))
    assert sharded(path, columns=as_prose) == [("Well.", text) for text in TALK]
    examples = read(path, columns=advised_columns(refusal(read, path))[0], reply_role="B")
    assert [responses for _, responses, _ in examples] == [[f"Well. {a}"] for a in A]


def test_bare_triples(saved):
    path = saved(rows(lambda *triple: triple))
    as_triples, as_turns = advised_columns(refusal(sharded, path))
    assert sharded(path, columns=as_triples) == SHARDED
    assert sharded(path, columns=as_turns) == [pair for triple in TRIPLES for pair in itertools.pairwise(triple)]


def test_speakers_that_would_be_read_as_turns(saved):
    with_times = rows(lambda q, a, _: {"turns": [["user", "9:00", q], ["agent", "9:01", a]]})
    assert "write each as [speaker, text]" in refusal(sharded, saved(with_times))
    one_chat = json.dumps([["AB"[n % 2], text] for n, text in enumerate(TALK)])
    (named,) = advised_columns(refusal(sharded, saved(one_chat)))
    assert sharded(saved(one_chat), columns=named) == list(itertools.pairwise(TALK))


def test_two_columns_of_prose(saved):
    path = saved(table("text body", lambda q, a, _: (q, f"{a} Be early.")))
    one, both = advised_columns(refusal(sharded, path))
    assert (len(sharded(path, columns=one)), len(sharded(path, columns=both))) == (6, 12)


def test_prose_under_another_name(saved):
    path = saved(table("stars review", lambda q, a, _: (5, f"{q} {a}")), "reviews.csv")
    assert sharded(path, columns=advised_columns(refusal(sharded, path))[-1]) == SHARDED


def candidates(path, **options):
    return list(read_candidates(str(path), RowOptions.build(options)).values())


@pytest.mark.parametrize("kind", ["IRC", "IRC without times", "syslog", "WhatsApp", "mbox", "HTML"])
def test_logs_mail_and_markup_as_candidates(saved, kind):
    path = saved(NO_PROSE[kind][0])
    message = refusal(candidates, path)
    assert candidates(path, format=re.search(r"--format (\w+)", message)[1])
    assert candidates(saved(converted(message, [[a] for a in A]))) == A
    hours = ["9:00 to 17:00 on weekdays", "10:00 - 14:00 on Saturdays"]
    assert candidates(saved("\n".join(hours))) == hours
