"""No file of an unfinished build holds what --redact removes."""

import pytest

from shards.text.files.opening import zstd
from tests.shards.sets import build, manifest_of, read, text_pairs
from tests.shards.writers import delimited, json_lines

PATTERN = r"\S+@\S+|\d{4,}"
SAID = "it&#8217;s  question {0} of ann{0}@secret.org"


def comment(number, name, parent):
    body = f"> quoted\n\n**{name}** " + SAID.format(number).replace("@", "&amp;#64;")
    return {"id": f"{name}{number:05}", "link_id": f"t3_{number:05}", "parent_id": parent, "body": body}


INPUTS = {
    "prose.jsonl": json_lines({"text": f"This is {n % 9}. Write to ann@secret.org now. Or not."} for n in range(20)),
    "pairs.csv": delimited([["q", "a"], *([SAID.format(n), f"answer {n}" * (n > 0)] for n in range(20))]),
    "reddit.jsonl": json_lines(
        comment(n, *link) for n in range(20) for link in (("a", f"t3_{n:05}"), ("b", f"t1_a{n:05}"))
    ),
    "chats.csv": delimited(
        [["conversation_id", "speaker", "text"]]
        + [[f"{n}@secret.org", f"{who}@secret.org", f"{who} {n} bo@secret.org"] for n in range(20) for who in "abba"]
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_text_is_redacted_before_it_is_spilled_and_the_result_is_the_same(saved, tmp_path, name):
    path, out = saved(INPUTS[name], name), tmp_path / "set"
    keys = {"redact": [PATTERN], "cased": True, "drop_duplicates": False}
    for stage in ("plan", "scatter"):
        build(path, out, stage, **keys)
    spilled = b"".join(zstd.decompress(part.read_bytes()) for part in tmp_path.glob(".set.partial/scattered/*.zst"))
    assert spilled and b"secret" not in spilled
    _, documents, stats = read(path, redact=[PATTERN], drop_duplicates=False)  # Unspilled, so redacted only once.
    labels = [text for d in documents for text, responds in zip(d.texts, d.is_response, strict=True) if responds]
    assert labels and sorted(label for _, label in text_pairs(build(path, out, **keys))) == sorted(labels)
    (source,) = manifest_of(out)["sources"].values()
    assert (source["kept"], source["skipped"]) == (stats.kept, stats.to_json()["skipped"])
