"""Six questions about buses, their right and wrong answers, and ways to lay them out in a file."""

from tests.shards import sets
from tests.shards.writers import delimited, json_lines

Q, A = [f"When is bus {n} due?" for n in range(6)], [f"Bus {n} is due at noon." for n in range(6)]
WRONG = A[1:] + A[:1]
TRIPLES = list(zip(Q, A, WRONG, strict=True))
PAIRS = [([q], [a], []) for q, a, _ in TRIPLES]
OBJECTS = [{"question": q, "answer": a} for q, a, _ in TRIPLES]
WITH_NEGATIVES = [([q], [a], [wrong]) for q, a, wrong in TRIPLES]


def sharded(path, **options):
    return [
        (document.texts[parent], text)
        for document in sets.read(path, **options)[1]
        for text, parent, is_response in zip(document.texts, document.parents, document.is_response, strict=True)
        if is_response
    ]


def rows(row_of):
    return json_lines(row_of(*triple) for triple in TRIPLES)


def table(header, row_of, **dialect):
    return delimited([header.split(), *(row_of(*triple) for triple in TRIPLES)], **dialect)


def judged(header, right, wrong, **dialect):
    """The wrong rows lie far from the right ones."""
    lines = [*((q, a, right) for q, a, _ in TRIPLES), *((q, bad, wrong) for q, _, bad in TRIPLES)]
    return delimited([*([header.split()] if header else []), *lines], **dialect)


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def said(question, answer):
    return chat(("user", question), ("assistant", answer))
