"""Markdown pages, the evidence that plain text is prose, and filters that no input has."""

import pytest

from polyenc_core.errors import UserError
from shards.config import CorpusOptions
from shards.readers import check_filters
from shards.readers.markdown import blocks_of
from tests.shards.sets import read, texts_of
from tests.shards.writers import comment, parquet

PAGE = """---
title: "Lost tickets"
draft: false
---
import Note from './note'

# Lost tickets {#lost}

Ask at **any** desk, on the day
of your [trip][1] ![a desk](desk.png).

```sh
ticket find. Then print.
```

    ticket print

> [!NOTE]
> Bring a photo &amp; your `card`.

- It is free\\*.<br>It is quick.

| Desk | Opens |
|---|---|
| North | at six |

<!-- Not for riders. Really. -->

<div class="tip">Keep the <b>receipt</b> too.</div>

{{< signup >}}

[1]: https://example.org/trips
"""
SENTENCES = [
    "Ask at any desk, on the day of your trip .",
    "Bring a photo & your card.",
    "It is free*.",
    "It is quick.",
    "Keep the receipt too.",
]


@pytest.mark.parametrize("name", ["lost.md", "lost.txt"])
def test_a_markdown_page_is_one_document(saved, name):
    for content in (PAGE, PAGE.replace("\n", "\r\n").encode("utf-8-sig"), PAGE[PAGE.index("# Lost") :]):
        found, (document,), _ = read(saved(content, name))
        assert (found, document.texts) == ("markdown", SENTENCES)


def test_headings_and_tables_are_blocks_but_no_sentences():
    others = [block.text for block in blocks_of(PAGE) if block.kind != "paragraph"]
    assert others == ["Lost tickets", "Desk; Opens", "North; at six"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Note: this is short.", "It is prose all the same."],
        ["他说：“走吧。”", "她问：“去哪里？”", "没有人回答。"] * 99,
        ["वह घर गया और उसने खाना खाया।", "फिर वह सो गया।"] * 99,
        ["วันนี้อากาศดีมาก", "เราจะไปสวนด้วยกัน"] * 99,
        ["서울(漢城)은 1394년에 수도가 되었다.", "그 뒤로 크게 자랐다."] * 99,
        ["`` come in , '' she said .", "he did n't move ."] * 99,
        ["— Tu viens ?", "Il dit : « Non. »", "* * *", "— Pourquoi ?"] * 99,
    ],
    ids=["short", "Chinese", "Hindi", "Thai", "Korean", "BookCorpus", "French"],
)
def test_prose_of_any_script_is_read(saved, lines):
    (texts,) = texts_of(saved("\n".join(lines)))
    assert "".join(texts).replace(" ", "") == "".join(lines).replace(" ", "")


def test_a_document_on_each_line(saved):
    documents = [[f"Bus {n} came late.", "Nobody minded."] for n in range(30)]
    path = saved("\n".join(map(" ".join, documents)))
    assert texts_of(path) == documents
    assert len(texts_of(path, format="text")) == 1


def test_a_filter_is_applied_or_refused(saved):
    items = [
        comment("a", None, "p", "one", score=5),
        comment("b", "a", "p", "two", score=3),
        comment("c", "a", "p", "x"),
    ]
    reddit, prose = saved(parquet(items), "reddit"), saved(parquet([{"text": "One. Two.", "score": 1}]), "prose")
    assert texts_of(reddit, min_score=3) == [["one", "two"]]
    check_filters([str(prose), str(reddit)], CorpusOptions(min_score=3))
    with pytest.raises(UserError, match="min_score applies only to the formats reddit"):
        check_filters([str(prose)], CorpusOptions(min_score=3))
    with pytest.raises(UserError, match="--reply-role applies only"):
        check_filters([str(reddit)], CorpusOptions(reply_role="agent"))
