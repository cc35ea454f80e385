import random
import re

import pytest

from polyenc_core.errors import UserError
from shards.text.files.opening import zstd
from tests.shards.sets import build, contents, manifest_of, read, small_blocks, small_pieces, text_pairs
from tests.shards.writers import COMPRESSORS, comment, json_lines, submission


def forum(rng, threads=60):
    """Submissions, and comments in any order. Some are deleted, and some parents are nowhere."""
    posts, comments = [], []
    for thread in (f"s{number}" for number in range(threads)):
        if rng.random() < 0.8:
            posts.append(submission(thread, f"title of {thread}", rng.choice(["", "[removed]", "and more"])))
        names = [None]
        for name in (f"{thread}c{number}" for number in range(rng.randint(0, 14))):
            body = "[deleted]" if rng.random() < 0.1 else f"said in {name}"
            fields = {"author": f"zq{name}", "created_utc": rng.choice([1, "2", 3.0]), "score": rng.choice([None, 2])}
            comments.append(comment(name, rng.choice([*names, *names[-2:], "lost"]), thread, body, **fields))
            names.append(name)
    rng.shuffle(comments)
    return posts, comments


def rebuilt_in_memory(posts, comments):
    items = {f"t3_{p['id']}": (None, f"{p['title']} {p['selftext'].replace('[removed]', '')}".strip()) for p in posts}
    items |= {f"t1_{c['id']}": (c["parent_id"], c["body"]) for c in comments if c["body"] != "[deleted]"}

    def history(name):
        return (*history(items[name][0]), items[name][1]) if name in items else ()

    return sorted((history(parent), text) for parent, text in items.values() if parent in items)


@pytest.fixture
def months(saved):
    posts, comments = forum(random.Random(0))
    files = [saved(COMPRESSORS["xz"](json_lines(posts).encode()), "dumps/RS_2019-01.xz")]
    for month, suffix in ((1, "zst"), (2, "bz2"), (3, "gz"), (1, "bz2")):  # The first month comes twice.
        content = COMPRESSORS[suffix](json_lines(comments[month - 1 :: 3]).encode())
        files.append(saved(content, f"dumps/RC_2019-0{month}.{suffix}"))
    return files, posts, comments


def test_threads_are_rebuilt_across_files_as_in_memory(months, tmp_path):
    files, posts, comments = months
    with small_pieces(4000), small_blocks():
        out = build(files, tmp_path / "set", valid_share=0.2)
    assert text_pairs(out) == rebuilt_in_memory(posts, comments)
    stats = manifest_of(out)["sources"]["reddit"]
    assert (
        stats["read"]
        == len(posts) + len(comments) + len(comments[::3])
        == stats["kept"] + sum(stats["skipped"].values())
    )
    assert stats["skipped"]["duplicate"] == sum(c["body"] != "[deleted]" for c in comments[::3])
    train, valid = (
        {re.search(r"s\d+", label)[0] for _, label in text_pairs(out, split)} for split in ("train", "valid")
    )
    assert valid and not train & valid


def test_no_author_reaches_the_set(months, tmp_path):
    out = build(months[0], tmp_path / "set")
    assert "zq" not in str(text_pairs(out))
    assert not any(b"zq" in content for content in contents(out).values())


def test_a_declared_window_of_two_gibibytes_is_accepted(saved):
    content = json_lines([submission("s", "hi"), comment("c", None, "s", "hello")]).encode()
    # A frame with no stated size, a window of 2^(10 + 21) bytes, and one stored block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(content) << 3 | 1).to_bytes(3, "little") + content
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(frame)
    assert read(saved(frame))[1][0].texts == ["hi", "hello"]


REPLIES = [
    ("deleted", "[removed]", {}, {"drop_deleted": False}),
    ("bot", "beep", {"author": "AutoModerator"}, {"bot_authors": ""}),
    ("bot", "beep", {"author": "RemindMeBot"}, {"bot_authors": "^other$"}),
    ("bot", "^(I am a bot), beep", {}, {"bot_text": ""}),
    ("link only", "[this](http://example.invalid/a_(b)) www.example.invalid", {}, {"drop_link_only": False}),
    ("duplicate", "plain", {}, {"drop_duplicates": False}),
]


def thread_with(saved, body, **fields):
    replies = [comment("a", None, "s", "plain", author="Talbot"), comment("b", None, "s", body, **fields)]
    return saved(json_lines([submission("s", "title"), *replies]))


@pytest.mark.parametrize(("reason", "body", "fields", "lenient"), REPLIES)
def test_each_filter_can_be_turned_off(saved, reason, body, fields, lenient):
    path = thread_with(saved, body, **fields)
    _, (thread,), stats = read(path)
    assert (thread.texts, stats.skipped) == (["title", "plain"], {reason: 1})
    assert len(read(path, **lenient)[1][0].texts) == 3


def test_score_and_subreddit_filters(saved):
    path = thread_with(saved, "other", score=-4, subreddit="AskCats")
    names = saved("# to keep\nr/Pets\n", "names.txt")
    assert read(path, min_score=0)[2].skipped == {"low score": 1}
    for settings in ({"subreddits": ["dogs,pets"]}, {"subreddits": [str(names)]}, {"exclude_subreddits": ["askcats"]}):
        _, (thread,), stats = read(path, **settings)
        assert (thread.texts, stats.skipped) == (["title", "plain"], {"subreddit left out": 1})
    with pytest.raises(UserError, match="no such file"):
        read(path, subreddits=["missing.txt"])


def test_markdown_and_entities_are_undone(saved):
    body = "&gt; you said\r\n\r\n**R&amp;amp;D** is *fun*, see [this](http://example.invalid). 2*3*4"
    assert read(thread_with(saved, body))[1][0].texts[2] == "you said R&D is fun, see this. 2*3*4"


def test_parents_in_a_loop_give_nothing(saved):
    _, documents, stats = read(saved(json_lines([comment("a", "b", "s", "x"), comment("b", "a", "s", "y")])))
    assert (documents, stats.skipped) == ([], {"no parent or reply": 2})
