"""A pattern of --redact is never misread."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyenc_core.errors import UserError
from shards.text.options import ReadOptions
from shards.text.redaction import remover
from tests.shards.sets import seeded


@pytest.mark.parametrize(
    ("text", "patterns"),
    [
        ("[0-9]{3,4}", ["[0-9]{3,4}"]),
        ("[A-Z][a-z]", ["[A-Z][a-z]"]),
        (r"\d{2,},[.,]+,a\,b", [r"\d{2,}", "[.,]+", r"a\,b"]),
        ("Ann, Bo", ["Ann", "Bo"]),
        ("[Ann, [0-9]{3,4}]", ["Ann", "[0-9]{3,4}"]),
        ("[]", []),
    ],
)
def test_set_splits_only_between_patterns(text, patterns):
    assert ReadOptions.from_text("redact", text) == patterns


def test_brackets_that_can_mean_two_things_are_refused():
    with pytest.raises(UserError, match="list or a character class"):
        ReadOptions.from_text("redact", "[0-9]")


def test_stored_settings_do_not_pass_for_patterns():
    with pytest.raises(UserError, match="Give the pattern again"):
        ReadOptions.build(ReadOptions(redact=["Quixote"]).shown())


@seeded
@given(st.lists(st.sampled_from(["a" * 70, "1" * 70, "b", "@", " ", ".", "7", "-"])).map("".join))
def test_the_result_is_that_of_re(text):
    for pattern in (r"\S+@\S+", r"[\w.]+@(\w)\1", r"\d+-\d", r"\w+?b", r"\S+@|7", r"[^@]+@", r"\w+(?<!b)\."):
        assert remover(pattern)(text) == re.sub(pattern, "", text)


def test_a_pasted_image_is_passed_once():
    image = "iVBORw0KGgo+/" * 200_000  # Trying each start would take hours.
    assert ReadOptions(redact=[r"\S+@\S+"]).clean(f"see {image} or me@example.org") == f"see {image} or"
