import re
from pathlib import Path

from shards.readers import READERS
from tests.shards.sets import text_pairs

DOCS = Path(__file__).parents[2] / "docs"
PAGE, INPUTS = ((DOCS / name).read_text(encoding="utf-8") for name in ("guides/corpora.md", "reference/inputs.md"))


def test_the_stock_webdataset_example_prints_every_pair(finished_set, tmp_path, monkeypatch, capsys):
    (tmp_path / "reddit").symlink_to(finished_set)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], {})
    printed = [tuple(side.strip() for side in line.split("->")) for line in capsys.readouterr().out.splitlines()]
    assert sorted(printed) == sorted((turns[-1], label) for turns, label in text_pairs(finished_set, "train"))


def test_every_format_is_listed():
    assert [name for name in READERS if f"`{name}`" not in INPUTS] == []
