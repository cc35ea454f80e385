"""Whatever a file holds, nothing but our own error comes out. POLYENC_FUZZ_ROUNDS makes the search longer."""

import json
import os
import random

import orjson
import pytest

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers import READERS, detect_format, read_records
from shards.text.files.inputs import InputFile
from shards.text.read_stats import ReadStats
from tests.shards.sets import read
from tests.shards.writers import COMPRESSORS, FORMS, json_lines

pytestmark = pytest.mark.slow
ROUNDS = int(os.environ.get("POLYENC_FUZZ_ROUNDS", 60))
SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\xff\xc3\r\n\t\"'\\,;[]{}<>&|"),
    *(b"\xff\xfe", b"\xef\xbb\xbf", b"\\ud800", b"null", b"1e999", b"</doc>", b"{{", b"[[", b"&amp;#xD800;", b"9" * 30),
]
ODD_VALUES = [None, True, -1, 2**70, 1.5, "", " ", "\0", "../x", [], [[]], [None], [{}], {}, {"text": {}}, '["', "t1_"]


def mutated(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        removed, added = rng.choice(
            [(0, rng.choice(SPLINTERS)), (1, rng.randbytes(1)), (1, rng.randbytes(1)), (9, b""), (0, data[other:][:60])]
        )
        data[at : at + removed] = added
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def with_odd_value(value, rng):
    """A copy of a JSON value in which one part is replaced or missing."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_odd_value(value[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


def is_read(path, **settings):
    try:
        _, documents, stats = read(path, max_bad_share=1, **settings)
        options = CorpusOptions.build({"max_bad_share": 1, **settings})
        source = InputFile(path, options)
        orjson.dumps(list(read_records(source, detect_format(source), options, ReadStats())))  # As a build stores them.
    except UserError as error:
        assert str(path) in str(error)
        return False
    assert stats.read == stats.kept + stats.skipped.total()
    assert all(text and text.encode() for document in documents for text in document.texts)
    return True


@pytest.mark.parametrize("form", FORMS)
def test_damaged_bytes(saved, form):
    rng, content = random.Random(form), FORMS[form].content()
    packed = [compress(content) for compress in COMPRESSORS.values()]
    outcomes = {
        is_read(
            saved(mutated(rng.choice(packed) if rng.random() < 0.1 else content, rng)),
            format=rng.choice(list(READERS)) if rng.random() < 0.2 else None,
        )
        for _ in range(ROUNDS)
    }
    assert False in outcomes


@pytest.mark.parametrize("form", ["reddit", "convokit", "doc-json", "turns", "messages", "documents"])
def test_odd_values_in_valid_json(saved, form):
    rng, rows = random.Random(form), [json.loads(line) for line in FORMS[form].content().splitlines()]
    assert True in {is_read(saved(json_lines(with_odd_value(row, rng) for row in rows))) for _ in range(ROUNDS)}


def test_a_deeply_nested_author_is_no_crash(saved):
    content = FORMS["reddit"].content().replace(b'"someone"', b"[" * 1000 + b"]" * 1000)
    assert is_read(saved(content))
