"""The settings of `polyenc tokenizer` and `polyenc shard`."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import field_validator

from polyenc_core.settings import setting
from shards.manifest import MAX_PAIR_TOKENS
from shards.text.files.opening import read_lines
from shards.text.options import ReadOptions
from shards.tokenizer import MAX_VOCAB_SIZE

# So many words in a row, shared with a test file, exclude a document.
NGRAM_WORDS = 12


def _subreddit_names(entries: list[str]) -> list[str]:
    words: list[str] = []
    for entry in entries:
        if Path(entry).is_file():
            words += [line.partition("#")[0] for _, line in read_lines(Path(entry))]
        elif "/" in re.sub(r"(^|[,\s])/?r/", "", entry) or entry.endswith(".txt"):
            raise ValueError("there is no such file")
        else:
            words.append(entry)
    names = {re.sub("^/?r/", "", name).casefold() for word in words for name in word.replace(",", " ").split()}
    if entries and not names:
        raise ValueError("it names no subreddit")
    return sorted(names)


class CorpusOptions(ReadOptions):
    heading = "filtering a corpus"

    language: str = setting("en", "The language whose abbreviations do not end a sentence.")
    max_bad_share: float = setting(
        0.05, "Fail if more than this fraction of a file's lines is bad.", ge=0, le=1, runtime=True
    )
    subreddits: list[str] = setting([], "Keep only these: names with commas, or a file of names.", flag="LIST")
    exclude_subreddits: list[str] = setting([], "Leave these out: names with commas, or a file of names.", flag="LIST")
    drop_deleted: bool = setting(True, "Reddit and ConvoKit: drop [deleted] and [removed] items.")
    drop_link_only: bool = setting(True, "Reddit and ConvoKit: drop items that hold nothing but links.")
    drop_duplicates: bool = setting(True, "Drop repeated documents, and repeated replies to one parent.")
    bot_authors: str = setting(
        r"(?i:^automoderator$|[_-]bot\d*$|^bot[_-])|[a-z0-9](Bot|BOT)\d*$",
        "Reddit: drop authors that match; empty keeps all.",
    )
    bot_text: str = setting(r"(?i)\bi(?: am|'m) a bot\b", "Reddit: drop texts that match; empty keeps all.")
    min_score: int | None = setting(None, "Reddit: drop items that scored less.")

    @field_validator("subreddits", "exclude_subreddits")
    @classmethod
    def _read_lists(cls, entries: list[str]) -> list[str]:
        return _subreddit_names(entries)

    @field_validator("bot_authors", "bot_text")
    @classmethod
    def _pattern_compiles(cls, pattern: str) -> str:
        return cls._patterns_compile([pattern])[0]

    @cached_property
    def _subreddit_sets(self) -> tuple[set[str], set[str]]:
        return set(self.subreddits), set(self.exclude_subreddits)

    def wants_subreddit(self, name: str) -> bool:
        wanted, unwanted = self._subreddit_sets
        return name.casefold() not in unwanted and (not wanted or name.casefold() in wanted)


class TokenizerConfig(CorpusOptions):
    heading = "a new tokenizer"

    vocab_size: int = setting(
        32_768, "The most entries that a new tokenizer may have.", flag="N", ge=320, le=MAX_VOCAB_SIZE
    )
    cased: bool = setting(False, "A new tokenizer keeps capital letters.", flag="")
    sample_mb: float = setting(50, "The most text, in MB, that a new tokenizer is trained on.", gt=0)


class ShardConfig(TokenizerConfig):
    heading = "the shards"

    tokenizer: str | None = setting(None, "A folder, run or Hub id. Without it, a tokenizer is trained.", flag="MODEL")
    max_tokens: int = setting(256, "The longest pair, special tokens included.", flag="N", ge=16, le=MAX_PAIR_TOKENS)
    long_texts: bool = setting(False, "In prose, fill each pair with whole sentences, up to --max-tokens.", flag="")
    # These two define the result through the fingerprint of the files' texts, since files may move.
    exclude: list[str] = setting(
        [], "Drop documents and threads that overlap this test file. May be repeated.", flag="TASK_FILE", runtime=True
    )
    # With 6, stock phrases of ConvAI2's validation set drop 43% of its training dialogues; with 8, 6%.
    exclude_min_words: int = setting(
        8, "The fewest words of a sentence or turn that count as an overlap.", ge=2, le=NGRAM_WORDS, runtime=True
    )
    shard_size: float = setting(128, "The size of each tar, in MB.", flag="MB", gt=0)
    valid_share: float = setting(0.005, "The fraction of documents or threads held out for validation.", ge=0, lt=1)
    seed: int = setting(0, "Decides the shuffle and the validation split.", ge=0)
    tmp_dir: str | None = setting(None, "Where to keep intermediate files.", flag="DIR", runtime=True)
    workers: int | None = setting(None, "Processes to use.", auto="one for each core", ge=1, runtime=True)

    def defining(self) -> dict[str, Any]:
        keys = super().defining()
        if not self.long_texts:  # What was stored before this key existed must still match its command.
            del keys["long_texts"]
        return keys
