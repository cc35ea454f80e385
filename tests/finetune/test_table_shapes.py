"""Tables in the shapes that public data sets have are read rightly."""

import json
import re

import pytest

from finetune.data.examples import TaskOptions
from finetune.data.readers import has_random_negatives
from polyenc_core.errors import UserError
from tests.finetune.bus_tables import (
    OBJECTS,
    PAIRS,
    TRIPLES,
    WITH_NEGATIVES,
    WRONG,
    A,
    Q,
    chat,
    judged,
    rows,
    said,
    sharded,
    table,
)
from tests.finetune.test_tasks import read
from tests.shards.writers import arrow, delimited, json_lines, workbook

NAMED = "context=left,response=right"
SHAPES_WITH_NEGATIVES = {
    "label": (judged("question answer label", 1, 0), None),
    "label as Ubuntu's": (judged("Context Utterance Label", 1.0, 0.0), None),
    "label in words": (judged("Q A is_correct", "Yes", "no"), None),
    "label -1": (judged("query passage label", 1, -1), None),
    "label, WikiQA": (judged("Question Sentence Label", 1, 0, delimiter="\t"), None),
    "label under other headers": (judged("left right is_duplicate", True, False), NAMED),
    "label named": (judged("left right gut", 0.9, 0.1), f"{NAMED},label=gut"),
    "label by value": (judged("left right label", 0, 2), f"{NAMED},label=label:0"),
    "label by word": (judged("left right x", "entailment", "neutral"), f"{NAMED},label=x:Entailment"),
    "label from a grade": (judged("left right score", 4.2, 3), f"{NAMED},label=score:4+"),
    "label as a question": (judged("Question Answer Correct?", "Yes", "No"), None),
    "label as a verdict": (judged("question answer label", "accepted", "rejected"), None),
    "label beside a text": (judged("query text label", 1, 0), None),
    "label as a mark or a gap": (judged("question answer ok", "x", ""), "label=ok:x"),
    "label of each answer": (
        rows(lambda q, a, w: {"question": q, "answers": [{"text": w, "label": 0}, {"text": a, "label": 1}]}),
        None,
    ),
    "label of each answer, by column": (
        rows(lambda q, a, w: {"question": q, "answers": {"answer": [w, a], "is_correct": [False, True]}}),
        None,
    ),
    "triples as lists": (rows(lambda *triple: triple), "context=1,response=2,negatives=3"),
    "label by number": (judged("", 1, 0), "context=1,response=2,label=3"),
    "label first": (
        "label\tcontext\tresponse\n" + "".join(f"1\t{q}\t{a}\n0\t{q}\t{w}\n" for q, a, w in TRIPLES),
        None,
    ),
    "label, no header": ("".join(f"1\t{q}\t{a}\n0\t{q}\t{w}\n" for q, a, w in TRIPLES), None),
    "labels in a list": (rows(lambda q, a, w: {"query": q, "answers": [w, a], "labels": [0, 1]}), None),
    "labelled chats": (
        json_lines({"messages": said(q, text), "label": text == a} for q, a, w in TRIPLES for text in (w, a)),
        None,
    ),
    "pos and neg": (rows(lambda q, a, w: {"query": q, "pos": [a], "neg": [w], "pos_scores": [0.5]}), None),
    "passages": (
        rows(lambda q, a, w: {"query": q, "positive_passages": [{"text": a}], "negative_passages": [{"text": w}]}),
        None,
    ),
    "MS MARCO": (rows(lambda q, a, w: {"query": q, "passages": {"is_selected": [0, 1], "passage_text": [w, a]}}), None),
    "preferences": (rows(lambda q, a, w: {"prompt": q, "chosen": a, "rejected": w, "score": len(a) % 7 / 9}), None),
    "preferences as chats": (
        rows(lambda q, a, w: {"prompt": q, "chosen": said(q, a), "rejected": said(q, w), "messages": said(q, a)}),
        None,
    ),
    "preferences without a prompt": (rows(lambda q, a, w: {"chosen": said(q, a), "rejected": said(q, w)}), None),
    "preferences, ShareGPT": (
        rows(
            lambda q, a, w: {
                "conversations": [{"from": "human", "value": q}],
                "chosen": {"from": "gpt", "value": a},
                "rejected": {"from": "gpt", "value": w},
            }
        ),
        None,
    ),
    "preferences, hh-rlhf": (
        rows(lambda q, a, w: {k: f"\n\nHuman: {q}\n\nAssistant: {t}" for k, t in (("chosen", a), ("rejected", w))}),
        None,
    ),
    "pandas lists": (table("context response negatives", lambda q, a, w: ([q], [a], [w])), None),
    "triples": (delimited(TRIPLES, delimiter="\t"), "context=1,response=2,negatives=3"),
    "distractors": (table("question distractor1 correct_answer", lambda q, a, w: (q, w, a)), None),
}


@pytest.mark.parametrize("shape", SHAPES_WITH_NEGATIVES)
def test_wrong_responses_are_negatives_and_never_pairs(saved, shape):
    content, named = SHAPES_WITH_NEGATIVES[shape]
    path = saved(content)
    assert read(path, columns=named) == WITH_NEGATIVES
    assert sharded(path, columns=named) == list(zip(Q, A, strict=True))
    assert not has_random_negatives(str(path), TaskOptions(columns=named))


SHAPES = {
    "plural": (table("Questions Answers", lambda q, a, _: (q, a)), None),
    "completion": (rows(lambda q, a, _: {"prompt": q, "completion": a}), None),
    "message and reply": (table("user message reply", lambda q, a, _: ("ann", q, a)), None),
    "instruction": (rows(lambda q, a, _: {"instruction": q, "input": "", "output": a, "text": f"{q} {a}"}), None),
    "an empty rival": (rows(lambda q, a, _: {"context": "", "question": q, "answer": a}), None),
    "a copy as rival": (rows(lambda q, a, _: {"question": q, "answer": a, "output": a}), None),
    "a prompt of messages": (rows(lambda q, a, _: {"messages": chat(("user", q)), "response": a}), None),
    "SQuAD's answers": (rows(lambda q, a, _: {"question": q, "answers": {"text": [a], "answer_start": [0]}}), None),
    "no header": (delimited(zip(Q, A, strict=True)), "context=1,response=2"),
    "no header, a sheet": (workbook(zip(A, Q, strict=True)), "context=2,response=1"),
    "numbers under a header": (table("Frage Antwort", lambda q, a, _: (q, a)), "context=1,response=2"),
    "pandas' numbers": (table("0 1", lambda q, a, _: (q, a)), "context=0,response=1"),
    "numbers in JSON": (rows(lambda q, a, _: {"x": q, "y": a}), "context=1,response=2"),
    "Arrow": (arrow(OBJECTS), None),
    "Feather": (arrow(OBJECTS, is_stream=False), None),
    "rows under a key": (json.dumps({"version": 1, "data": OBJECTS}, indent=1), None),
    "rows two keys down": (json.dumps({"shop": {"name": "Buses", "faq": OBJECTS}}, indent=1), None),
    "a key for each topic": (json.dumps({"early": OBJECTS[:2], "tags": [{"x": 1}], "late": OBJECTS[2:]}), None),
    "a key for each chat": (json.dumps({q: {"messages": said(q, a)} for q, a, _ in TRIPLES}, indent=1), None),
    "speakers and texts": (rows(lambda q, a, _: {"turns": [["customer", q], ["agent", a]]}), None),
    "names and texts": (table("id dialog", lambda q, a, _: (1, [[f"Rider {q[12]}", q], [f"Desk {q[12]}", a]])), None),
    "bare speakers and texts": (rows(lambda q, a, _: [["Customer:", q], ["Agent:", a]]), None),
    "speakers in a history": (rows(lambda q, a, _: {"context": [["user", q]], "response": a}), None),
    "a reply with Ubuntu's marks": (
        table("Context Utterance Label", lambda q, a, _: (f"{q} __eou__ __eot__", f"{a} __eou__", 1.0)),
        None,
    ),
    "rows by id": (json.dumps(dict(enumerate(OBJECTS))), None),
    "columns of pandas": (json.dumps({"question": dict(enumerate(Q)), "answer": dict(enumerate(A))}), None),
    "pandas' split": (json.dumps({"columns": ["q", "a"], "data": list(zip(Q, A, strict=True))}), None),
    "a key for each speaker": (rows(lambda q, a, _: {"conversation": [{"human": q, "assistant": a}]}), None),
    "MultiWOZ": (rows(lambda q, a, _: {"turns": chat(("USER", q), ("SYSTEM", a))}), None),
    "Slack": (
        json_lines(
            {"ts": f"{q}{text}", "thread_ts": f"{q}{q}", "text": text} for q, a, _ in TRIPLES for text in (q, a)
        ),
        None,
    ),
    "moods of turns": (
        delimited([["chat_id", "text", "label"], *((q, t, "negative") for q, a, _ in TRIPLES for t in (q, a))]),
        None,
    ),
    "flags of turns": (
        delimited([["chat_id", "text", "flag"], *((q, t, int(t == q)) for q, a, _ in TRIPLES for t in (q, a))]),
        None,
    ),
    "ConvAI2": ("".join(f"1 {q}\t{a}\n" for q, a, _ in TRIPLES), None),
    "ParlAI's text": ("".join(f"text:{q}\tlabels:{a}\tepisode_done:True\n" for q, a, _ in TRIPLES), None),
    "columns as lists": (json.dumps({"question": Q, "answer": A}), None),
    "indented objects": ("\n".join(json.dumps(row, indent=1) for row in OBJECTS), None),
    "an array of lists": (json.dumps(list(zip(Q, A, strict=True)), indent=1), None),
    "lines of lists": (rows(lambda q, a, _: [q, a]), None),
    "ParlAI's conversations": (
        rows(lambda q, a, _: {"dialog": [[{"id": "x", "text": q}, {"id": "y", "text": a}]]}),
        None,
    ),
    "typed parts": (rows(lambda q, a, _: {"messages": said(*([{"type": "text", "value": t}] for t in (q, a)))}), None),
    "Gemini": (rows(lambda q, a, _: {"contents": [{"role": "x", "parts": [{"text": t}]} for t in (q, a)]}), None),
    "a conversation column": (rows(lambda q, a, _: {"conversation_id": q, "conversation": said(q, a)}), None),
    "turns by column": (rows(lambda q, a, _: {"turns": {"speaker": [0, 1], "utterance": [q, a]}}), None),
    "messages from pandas": (table("id messages", lambda q, a, _: (1, said(q, a))), None),
    "messages from numpy": (table("id messages", lambda q, a, _: (1, str(said(q, a)).replace("}, ", "}\n "))), None),
    "turns from numpy": (table("dialog act", lambda q, a, _: (f"[{q!r}\n {a!r}]", "[1 2]")), None),
    "named lines": (rows(lambda q, a, _: {"dialogue": f"Ann: {q}\r\n#Person2#: {a}", "summary": "Buses."}), None),
    "Guanaco": (rows(lambda q, a, _: {"text": f"### Human: {q}### Assistant: {a}"}), None),
    "Llama's template": (table("text", lambda q, a, _: [f"<s>[INST] {q} [/INST] {a} </s>"]), "text=text"),
    "ChatML": (
        rows(lambda q, a, _: {"text": f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>"}),
        None,
    ),
    "DailyDialog": ("".join(f"{q} __eou__ {a} __eou__\n" for q, a, _ in TRIPLES), None),
    "tweets": (
        delimited(
            [
                ["tweet_id", "text", "in_response_to_tweet_id"],
                *([10 + n, a, f"{n}.0"] for n, a in enumerate(A)),
                *([n, q, ""] for n, q in enumerate(Q)),
            ]
        ),
        None,
    ),
    "OASST": (
        json_lines(
            {"message_id": text, "parent_id": parent, "text": text, "message_tree_id": q, "labels": {"name": ["x"]}}
            for q, a, _ in TRIPLES
            for text, parent in ((q, None), (a, q))
        ),
        None,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_of_public_data_sets(saved, shape):
    content, named = SHAPES[shape]
    path = saved(content)
    assert read(path, columns=named) == PAIRS
    assert sharded(path, columns=named) == list(zip(Q, A, strict=True))


def test_contexts_of_several_columns(saved):
    def context(**cells):
        lines = [{**cells, "output": "a"}, {**{name: f"{cell}!" for name, cell in cells.items()}, "output": "b"}]
        return read(saved(json_lines(lines)))[0][0]

    assert context(input="I am a member.", instruction="Say when.") == ["Say when.", "I am a member."]
    assert context(instruction="Say when.", context="A long page.") == ["A long page.", "Say when."]
    history = json_lines([{"history": [["hi", "hello"]], "query": "when?", "response": "now"}])
    assert read(saved(history))[0][0] == ["hi", "hello", "when?"]
    both = saved(table("page question answer", lambda q, a, w: (w, q, a)))
    assert read(both, columns="context=page+question")[0][0] == [WRONG[0], Q[0]]


def test_numpy_lists_keep_their_items_apart(saved):
    negatives = "['It is late.' \"It's gone.\"\n 'No.']"
    assert read(saved(delimited([["q", "a", "negatives"], ["q", "a1", negatives], ["q", "a2", "[]"]]))) == [
        (["q"], ["a1"], ["It is late.", "It's gone.", "No."]),
        (["q"], ["a2"], []),
    ]
    code = saved(delimited([["q", "a"], ["list?", "['x', 'y']"], ["more?", "No."]]))
    assert read(code)[0][1] == ["['x', 'y']"]
    unclosed = "['" + "\\'" * 100_000 + "]"  # Minutes, in quadratic time.
    assert read(saved(delimited([["q", "a"], ["list?", unclosed]])))[0][1] == [unclosed]


TOOL_CALLS = {
    "OpenAI": [{"role": "assistant", "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "{}"}],
    "with words": [{"role": "assistant", "content": "One moment.", "function_call": {"name": "f"}}],
    "items": [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": "{}"}],
    "blocks": chat(
        ("assistant", [{"type": "tool_use", "input": {}}]), ("user", [{"type": "tool_result", "content": "7"}])
    ),
    "ShareGPT": [{"from": "function_call", "value": "f()"}, {"from": "observation", "value": "7"}],
    "tags": chat(("assistant", "<tool_call>f()</tool_call>"), ("user", "<tool_response>7</tool_response>")),
    "weight": [{"role": "assistant", "content": "Who cares?", "weight": 0}],
}


@pytest.mark.parametrize("kind", TOOL_CALLS)
def test_tools_and_opening_questions_are_no_responses(saved, kind):
    turns = [*chat(("developer", "Be brief."), ("user", Q[0])), *TOOL_CALLS[kind], *chat(("assistant", A[0]))]
    path = saved(json_lines([{"messages": turns}] * 2))
    assert [(context[:2], responses) for context, responses, _ in read(path)] == [(["Be brief.", Q[0]], [A[0]])] * 2
    assert [label for _, label in sharded(path)] == [A[0]] * 2


def test_langchain_names_the_speaker_as_a_type(saved):
    turns = [{"type": kind, "content": text} for kind, text in (("system", "Help."), ("human", Q[0]), ("ai", A[0]))]
    assert sharded(saved(json_lines([{"messages": turns}] * 2))) == [(Q[0], A[0])] * 2


@pytest.mark.parametrize(
    "content",
    [
        "1 your persona: x.\n2 my y.\n3 hi\thello\t\tno|hello\n4 bye\tsee you\n1 __SILENCE__\tso\n2 eh\toh\n",
        "text:your persona: x.\\nhi\tlabels:hello\ntext:bye\tlabels:see you\tepisode_done:True\n\n"
        "text:__SILENCE__\tlabels:so\ntext:eh\tlabels:oh\tepisode_done:True\n",
    ],
    ids=["convai2", "parlai"],
)
def test_episodes_are_sharded_as_conversations(saved, content):
    talk = [("hi", "hello"), ("hello", "bye"), ("bye", "see you"), ("so", "eh"), ("eh", "oh")]
    assert sharded(saved(content)) == talk


@pytest.mark.parametrize(
    "content",
    [
        judged("question answer is_wrong", 0, 1),
        judged("question answer status", "accepted", "rejected"),
        judged("question answer ok", "x", ""),
        judged("question answer label", 1, 0).replace("label", ""),
        rows(lambda *triple: triple),
        json_lines([q, text, int(text == a)] for q, a, w in TRIPLES for text in (a, w)),
    ],
    ids=["inverted", "status", "marks", "no name", "lists", "labelled lists"],
)
def test_following_the_advice_gives_the_negatives(saved, content):
    with pytest.raises(UserError) as error:
        read(saved(content))
    assert read(saved(content), columns=re.search(r"add --columns ([^ .]+)", str(error.value))[1]) == WITH_NEGATIVES


@pytest.mark.parametrize(
    "content",
    [
        table("text response", lambda q, a, _: (f"{q} {a}", "Thanks." * (q == Q[0]))),
        table("text question label", lambda q, a, _: (f"{q} {a}", q, "buses")),
    ],
    ids=["a few replies", "a topic"],
)
def test_prose_beside_other_columns_stays_prose(saved, content):
    assert sharded(saved(content)) == list(zip(Q, A, strict=True))


def test_each_pattern_of_an_intent_is_a_context(saved):
    intents = [
        {"tag": "due", "patterns": Q[:2], "responses": A[:1], "context": [""]},
        {"tag": "unknown", "patterns": [], "responses": ["Pardon?"], "context": [""]},
    ]
    path = saved(json.dumps({"intents": intents}, indent=1))
    assert read(path) == [([Q[0]], A[:1], []), ([Q[1]], A[:1], [])]
    assert sharded(path) == [(Q[0], A[0]), (Q[1], A[0])]


def test_a_chat_that_is_one_object(saved):
    messages = [{"from": who, "text": text} for q, a, _ in TRIPLES[:2] for who, text in (("ann", q), ("desk", a))]
    messages = [message | {"id": n, "reply_to_message_id": 1 if n == 3 else None} for n, message in enumerate(messages)]
    path = saved(json.dumps({"name": "Desk", "messages": messages}, indent=1))
    assert sharded(path) == [(Q[0], A[0]), (A[0], Q[1]), (Q[1], A[1])]
    assert read(path, reply_role="desk") == [(Q[:1], A[:1], []), ([Q[0], A[0], Q[1]], A[1:2], [])]


def test_rows_under_data_are_no_conversation(saved):
    path = saved(json.dumps({"data": [{"id": n, "text": f"{q} {a}"} for n, (q, a, _) in enumerate(TRIPLES)]}))
    assert sharded(path) == list(zip(Q, A, strict=True))


@pytest.mark.parametrize("header", ["text label", "sentence label", "text label_text label"])
def test_names_as_labels_are_intents(saved, header):
    intents = ["timetable", "fares"] * 3
    cells = ((q, intent, int(intent == "fares")) for q, intent in zip(Q, intents, strict=True))
    path = saved(delimited([header.split(), *(row[: len(header.split())] for row in cells)]))
    assert read(path) == [([q], [intent], []) for q, intent in zip(Q, intents, strict=True)]
