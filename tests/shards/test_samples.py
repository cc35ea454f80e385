"""The readers on real downloads."""

import bz2
import csv
import itertools
import json
import re
from xml.etree import ElementTree

import mwparserfromhell
import pytest
from mwparserfromhell import nodes

from shards.readers.records import HOLE
from shards.readers.wikitext import FORMULA_TAGS, HIDDEN_TAGS, LANGUAGE_LINK, template_text, visible_text
from shards.shard_set import ShardSet
from shards.text.files.opening import zstd
from tests.shards.sets import build, manifest_of, read, texts_of

HIDDEN = {"file", "image", "category"}


def test_reddit_gives_a_pair_for_each_reply_whose_parent_is_there(samples, bert_tiny, tmp_path):
    items = {}
    for path in (samples / "reddit").iterdir():
        window = {zstd.DecompressionParameter.window_log_max: 31}
        packed = path.read_bytes()
        content = zstd.decompress(packed, options=window) if path.suffix == ".zst" else bz2.decompress(packed)
        for item in map(json.loads, content.splitlines()):
            if item.get("body", item.get("title")).strip():
                items[("t1_" if "body" in item else "t3_") + item["id"]] = item
    unfiltered = dict.fromkeys(["drop_deleted", "drop_link_only", "drop_duplicates"], False) | {
        "bot_authors": "",
        "bot_text": "",
    }
    out = build(samples / "reddit", tmp_path / "set", tokenizer=str(bert_tiny), **unfiltered)
    manifest = manifest_of(out)
    assert manifest["sources"]["reddit"]["read"] == 13_776 + 556
    # A few texts are nothing but markup.
    expected = sum(item.get("parent_id") in items for item in items.values())
    assert expected - 10 <= manifest["train"]["pairs"] + manifest["valid"]["pairs"] <= expected
    train = ShardSet(str(out)).splits["train"]
    assert sum(shard.bytes for shard in train.shards) / train.tokens.sum() < 3


def seen_in_tree(code):
    """The plain way to `visible_text`: from mwparserfromhell's tree."""
    for node in code.nodes:
        if isinstance(node, nodes.Text):
            yield str(node)
        elif isinstance(node, nodes.HTMLEntity):
            yield node.normalize()
        elif isinstance(node, nodes.Wikilink):
            target = "".join(seen_in_tree(node.title)).strip()
            is_file = ":" in target and target.partition(":")[0].strip().lower() in HIDDEN
            if not is_file and not (node.text is None and LANGUAGE_LINK.match(target)):
                yield from seen_in_tree(node.text) if node.text else target.lstrip(":")
        elif isinstance(node, nodes.ExternalLink) and node.title:
            yield from seen_in_tree(node.title)
        elif isinstance(node, nodes.Template):
            unnamed = ["".join(seen_in_tree(param.value)).strip() for param in node.params if not param.showkey]
            yield template_text("".join(seen_in_tree(node.name)), unnamed.copy)
        elif isinstance(node, nodes.Tag) and str(node.tag).lower() in FORMULA_TAGS:
            yield HOLE
        elif isinstance(node, nodes.Tag) and str(node.tag).lower() not in HIDDEN_TAGS:
            yield from (node.wiki_markup or " ") if node.self_closing else seen_in_tree(node.contents)


def test_the_parsers_private_tokenizer_agrees_with_its_public_tree():
    """Needs no samples, so that it guards every upgrade of mwparserfromhell."""
    markup = (
        "== Title ==\n''A'' {{box|x={{{1}}}}}{{lang|fr|[[le]]|x=y}} "
        "[[cat]] [[Dog|dogs]][[File:a.png|thumb|b]][[fr:Chat]]<!-- c --> "
        "&amp;&#65;&#x42; [http://example.org site]<ref>''gone</ref><br/><b>bold</b>\n* item"
    )
    tree = mwparserfromhell.parse(markup, skip_style_tags=True)
    expected = f"\n''A'' {HOLE}le cat dogs &AB site bold\n* item"
    assert visible_text(markup, HIDDEN) == "".join(seen_in_tree(tree)) == expected


@pytest.mark.slow
def test_wikipedia_dump(samples):
    (path,) = (samples / "wikipedia").glob("*.bz2")
    name, documents, stats = read(path)
    assert (name, stats.read, stats.skipped["redirect"] + stats.skipped["not an article"]) == ("mediawiki", 206, 100)
    assert documents[0].texts[0].startswith("Anarchism is a political philosophy that")
    sentences = [text for document in documents for text in document.texts]
    assert sum(bool(re.search(r"\{\{|\[\[|<ref|'''|\|\||thumb\|", text)) for text in sentences) < 0.001 * len(sentences)
    with bz2.open(path) as file:
        texts = (element.text for _, element in ElementTree.iterparse(file) if element.tag.endswith("}text"))
        for markup in itertools.islice((text for text in texts if len(text) > 999), 10):
            assert visible_text(markup, HIDDEN) == "".join(
                seen_in_tree(mwparserfromhell.parse(markup, skip_style_tags=True))
            )


@pytest.mark.parametrize("folder", ["extractor", "extractor-json", "korean"])
def test_wikiextractor(samples, folder):
    path = samples / "wikipedia" / folder / "AA" / "wiki_00"
    name, documents, stats = read(path)
    assert (name, stats.read) == ("wikiextractor", len(re.findall(r'(?m)^(<doc |\{")', path.read_text())))
    assert not stats.bad_lines and not any(document.texts[0] == document.title for document in documents)
    lengths = sorted(len(text) for document in documents for text in document.texts)
    assert 30 < lengths[len(lengths) // 2] < 200


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("1342-0.txt", "a single man in possession of a good fortune, must be in want of a wife."),
        ("1661-8.txt", "fiancé"),
        (
            "11-0.txt",
            "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing",
        ),
    ],
)
def test_books(samples, name, sentence):
    kind, (book,), _ = read(samples / "books" / name)
    assert kind == "book" and any(sentence in text for text in book.texts)
    assert not any("Gutenberg-tm" in text or "Release Date" in text for text in book.texts)


def test_korean_pairs_in_a_table(samples):
    path = samples / "korean-chat" / "ChatbotData.csv"
    with path.open(encoding="utf-8", newline="") as file:
        assert texts_of(path) == [[" ".join(row[key].split()) for key in "QA"] for row in csv.DictReader(file)]
