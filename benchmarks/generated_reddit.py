"""Monthly dumps shaped like Pushshift's, of any size."""

import itertools

import numpy as np
import orjson

from shards.text.files.opening import zstd

# Names, numbers and typing errors, which keep a real corpus's vocabulary growing.
RARE_WORD_SHARE = 0.03
_BATCH = 2000
_OTHER_FIELDS = {
    "author_flair_css_class": None, "author_flair_text": None, "can_gild": True, "controversiality": 0,
    "distinguished": None, "edited": False, "gilded": 0, "is_submitter": False, "retrieved_on": 1_500_000_000,
    "stickied": False, "subreddit": "generated", "subreddit_id": "t5_0", "score": 1,
}  # fmt: skip


def _bodies(words, random):
    ends = np.minimum(random.lognormal(2.9, 1.0, _BATCH).astype(int) + 1, 1500).cumsum().tolist()
    drawn = words[random.integers(len(words), size=ends[-1])]
    rare = np.flatnonzero(random.random(len(drawn)) < RARE_WORD_SHARE)
    drawn[rare] = [f"x{number:x}" for number in random.zipf(1.1, len(rare)).tolist()]
    drawn = drawn.tolist()
    return [" ".join(drawn[start:end]) for start, end in itertools.pairwise([0, *ends])]


def write_months(folder, count, month_bytes, words):
    """Words are drawn from `words`. A reply goes to one of the latest threads, so threads cross months."""
    random, words = np.random.default_rng(0), np.array(words, object)
    names, threads = map("{:x}".format, itertools.count()), []
    paths = [folder / f"RC_{2010 + month // 12}-{month % 12 + 1:02d}.zst" for month in range(count)]
    for path in paths:
        with zstd.open(path, "wb", level=1) as file:
            while file.tell() < month_bytes:
                lines = []
                for body, (kind, where, whom) in zip(
                    _bodies(words, random), random.random((_BATCH, 3)).tolist(), strict=True
                ):
                    if kind < 0.05 or not threads:
                        threads = [*threads[-499:], [f"t3_{next(names)}"]]
                    thread, name = threads[int(where * len(threads))], next(names)
                    place = {"id": name, "link_id": thread[0], "parent_id": thread[int(whom**2 * len(thread))]}
                    body = "[deleted]" if kind > 0.94 else body
                    lines.append(orjson.dumps({**place, "author": f"user{name}", "body": body, **_OTHER_FIELDS}))
                    thread.append(f"t1_{name}")
                file.write(b"\n".join(lines) + b"\n")
    return paths
