"""A Wikipedia sentence is whole, or is dropped."""

import pytest

from tests.shards.sets import build, manifest_of, read, texts_of
from tests.shards.writers import dump, json_lines, page, parquet


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("It is {{convert|12|km|mi|abbr=on}} long.", "It is 12 km long."),
        ("It is {{Convert|3|to|5|C|0}} in May.", "It is 3 to 5 °C in May."),
        ("He is {{cvt|6|ft|2|in|m}} tall.", "He is 6 ft 2 in tall."),
        ("Some {{formatnum:4500}} live here.", "Some 4500 live here."),
        ("They say {{lang|fr|''le [[lac]]''}} and {{nowrap|40 minutes}}.", "They say le lac and 40 minutes."),
        ("It is old{{citation needed|date=May}} and grey.{{unknown note}}", "It is old and grey."),
        ("{{Infobox|a=b}}Bonn ({{IPA|bɔn}}; founded 11 BC) is a city.", "Bonn (founded 11 BC) is a city."),
    ],
)
def test_templates_give_their_text(saved, markup, text):
    assert texts_of(saved(dump([page("T", f"{markup} That is all.")]))) == [[text, "That is all."]]


@pytest.mark.parametrize(
    "markup",
    [
        "It costs {{US$|4}} today.",
        "{{As of|2010}}, few stay.",
        "So <math>x</math> is small.",
        "It is {{convert|4|e6qx}}.",
    ],
)
def test_a_sentence_with_a_hole_goes_and_its_neighbours_make_no_pair(saved, tmp_path, markup):
    path = saved(dump([page("T", f"One is here. Two is here. {markup} Four is here. Five is here.")]))
    _, (document,), _ = read(path)
    assert document.texts == ["One is here.", "Two is here.", "Four is here.", "Five is here."]
    assert list(document.parents) == [-1, 0, -1, 2]
    for long_texts in (False, True):
        assert manifest_of(build(path, tmp_path / str(long_texts), long_texts=long_texts))["train"]["pairs"] == 2


def test_the_holes_that_wikiextractor_shows(saved):
    text = (
        "Bonn (; founded 11 BC) is a city. It is old (). It lies , by road, from here. Its size is formula_1 or less."
    )
    path = saved(json_lines([{"id": "1", "url": "u", "title": "Bonn", "text": text}]))
    assert texts_of(path) == [["Bonn (founded 11 BC) is a city.", "It is old."]]


WIKITEXT = [
    *("", " = Mill ( town ) = \n", "", ' It has a well @-@ known mill . Ann \'s " big " barn cost $ 1 @,@ 200 . \n'),
    *("", " = = History = = \n", "", " It burnt ( twice ) . \n", " = Goals ; A = \n", " It is 2 @.@ 5 % wood . \n"),
    *("", " = Brook = \n", "", " It is wet . It is cold . The <unk> lives there . \n"),
]


@pytest.mark.parametrize("form", ["text", "parquet"])
def test_wikitext(saved, capsys, form):
    rows = [{"text": line} for line in WIKITEXT]
    name, documents, _ = read(
        saved(parquet(rows) if form == "parquet" else "".join(line or " \n" for line in WIKITEXT))
    )
    assert (name, [document.title for document in documents]) == ("wikitext", ["Mill (town)", "Brook"])
    assert [document.texts for document in documents] == [
        ["It has a well-known mill.", 'Ann\'s "big" barn cost $1,200.', "It burnt (twice).", "It is 2.5% wood."],
        ["It is wet.", "It is cold."],
    ]
    assert "has <unk>" in capsys.readouterr().err
