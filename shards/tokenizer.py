"""A Hugging Face tokenizer as polyenc uses it: users' text never turns into a special token."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from polyenc_core.arrays import Ints
from polyenc_core.errors import UserError, first_line
from polyenc_core.fingerprints import fingerprint
from polyenc_core.model_guard import check_self_contained

FILES = ("tokenizer.json", "tokenizer_config.json")
MAX_VOCAB_SIZE = 2**22
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_ENCODE_BATCH = 4096


@dataclass(frozen=True)
class SpecialTokens:
    """A pair is `prefix input middle label suffix`, and a single text is `prefix text single_suffix`."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    single_suffix: list[int]
    # Segment 0 runs through this many tokens of `middle`.
    middle_in_first_segment: int
    # 0 for tokenizers such as RoBERTa's, whose models know one segment.
    label_segment: int
    # Stands between the turns of a context.
    separator: int

    @property
    def pair_specials(self) -> int:
        return len(self.prefix) + len(self.middle) + len(self.suffix)

    @property
    def single_specials(self) -> int:
        return len(self.prefix) + len(self.single_suffix)


class TextTokenizer:
    def __init__(self, files: dict[str, bytes], origin: object = "The tokenizer") -> None:
        """`files` are the two of `FILES`, which Hugging Face's AutoTokenizer loads."""
        self.files, self._origin = files, origin
        try:
            self._config = dict(json.loads(files["tokenizer_config.json"]))
            self._backend = Tokenizer.from_buffer(files["tokenizer.json"])
            self.size: int = max(self._backend.get_vocab().values()) + 1
            if self.size > MAX_VOCAB_SIZE:
                raise ValueError(f"its ids pass the limit of {MAX_VOCAB_SIZE:,}")
        except Exception as error:  # tokenizers raises the bare class.
            raise UserError(f"{origin}: the tokenizer is damaged ({first_line(error)}). Copy it again.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        if isinstance(self._backend.model, models.BPE):
            self._backend.model.dropout = None
        self.mask_id, self.pad_id, self.unknown_id = (self._named_id(f"{n}_token") for n in ("mask", "pad", "unk"))
        added = self._backend.get_added_tokens_decoder()
        named = {self._named_id(f"{name}_token") for name in ("mask", "pad", "unk", "cls", "sep", "bos", "eos")}
        self.special_ids = sorted(
            {index for index, token in added.items() if token.special} | {i for i in named if i is not None}
        )
        self._forbidden = np.zeros(self.size, bool)
        self._forbidden[[index for index in self.special_ids if index != self.unknown_id]] = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, str(self._origin))

    def _named_id(self, key: str) -> int | None:
        token = self._config.get(key)
        token = token.get("content") if isinstance(token, dict) else token
        return self._backend.token_to_id(token) if isinstance(token, str) else None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A tokenizer that polyenc saved."""
        try:
            return cls({name: (folder / name).read_bytes() for name in FILES}, folder)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Copy the whole folder again.") from None

    @classmethod
    def open(cls, model: Path) -> Self:
        """The tokenizer in the folder of a model or a shard set."""
        folder = next((model / name for name in ("tokenizer", "context") if (model / name / FILES[0]).is_file()), model)
        check_self_contained(folder, weights=False)
        if all((folder / name).is_file() for name in FILES):
            tokenizer = cls.read(folder)
            if tokenizer._config.get("saved_by") == "polyenc":
                return tokenizer
        if not any(folder.glob("*vocab*")) and not any(folder.glob("*.model")) and not (folder / FILES[0]).is_file():
            raise UserError(f"{model} holds no tokenizer. Give a folder or Hub id that has one.")
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as scratch:
            try:
                AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(scratch)
                content, config = ((Path(scratch) / name).read_bytes() for name in FILES)
            except Exception as error:
                raise UserError(f"Cannot load the tokenizer of {model}: {first_line(error)} Choose another.") from None
        # The folder that it came from must not change a shard set's bytes.
        settings = {key: value for key, value in json.loads(config).items() if "file" not in key and key != "is_local"}
        return cls._of(content, settings, str(model))

    @classmethod
    def _of(cls, content: bytes, config: dict[str, Any], origin: str) -> Self:
        text = json.dumps({**config, "saved_by": "polyenc"}, indent=1, sort_keys=True)
        return cls(dict(zip(FILES, (content, text.encode()), strict=True)), origin)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, cased: bool) -> Self:
        """Byte-level BPE, so that no script is unknown, with the paper's `[S]` around each text."""
        backend = Tokenizer(models.BPE())
        # Every turn starts with a space, whether the turns are encoded one by one or joined with line breaks.
        steps = [normalizers.NFC(), normalizers.Replace("\n", "\n "), *([] if cased else [normalizers.Lowercase()])]
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        backend.decoder = decoders.ByteLevel()
        specials = [
            AddedToken("[PAD]", special=True),
            AddedToken("[S]", special=True),
            AddedToken("[MASK]", special=True, lstrip=True),
        ]
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=specials,
            initial_alphabet=alphabet,
            show_progress=False,
        )
        # Merging is quadratic in the length of a word, and a pasted blob is one word.
        backend.train_from_iterator((text[:10_000] for text in texts), trainer)
        backend.post_processor = processors.TemplateProcessing(
            single="[S] $A [S]",
            pair="[S] $A [S] [S]:1 $B:1 [S]:1",
            special_tokens=[("[S]", backend.token_to_id("[S]"))],
        )
        config = {
            "tokenizer_class": _GENERIC_CLASS,
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            "model_max_length": 512,
            "pad_token": "[PAD]",
            "mask_token": "[MASK]",
            "cls_token": "[S]",
            "sep_token": "[S]",
        }
        return cls._of(backend.to_str().encode(), config, "The new tokenizer")

    def save(self, folder: Path, max_length: int | None = None, with_segments: bool = True) -> None:
        """The last two describe the model that it is saved with."""
        folder.mkdir(exist_ok=True)
        (folder / FILES[0]).write_bytes(self.files[FILES[0]])
        config = dict(self._config)
        # transformers 4 fails on these two spellings of version 5, which still reads the older ones.
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = _GENERIC_CLASS
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if max_length is not None:
            config["model_max_length"] = max_length
        if not with_segments:
            config["model_input_names"] = ["input_ids", "attention_mask"]
        (folder / FILES[1]).write_text(json.dumps(config, indent=1, sort_keys=True))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that turn text into the same ids."""
        state = json.loads(self._backend.to_str())
        # The special tokens of the model's vocabulary are left out, so that stored fingerprints stay valid.
        added = [
            token
            for token in state["added_tokens"]
            if not token["special"] or self._backend.model.token_to_id(token["content"]) != token["id"]
        ]
        return fingerprint([state["model"], state["normalizer"], state["pre_tokenizer"], self.special_ids, *added])

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a single-spaced text is sure to give the tokens of its words, each encoded alone."""
        state = json.loads(self._backend.to_str())
        normalizer, splitter = state["normalizer"] or {"normalizers": []}, state["pre_tokenizer"] or {}
        return (
            all(token["special"] for token in state["added_tokens"])
            and all(
                step["type"] in ("BertNormalizer", "NFC", "Lowercase") or step.get("pattern") == {"String": "\n"}
                for step in normalizer.get("normalizers", [normalizer])
            )
            and (
                splitter.get("type") == "BertPreTokenizer"
                or (splitter.get("type") == "ByteLevel" and splitter["add_prefix_space"] and splitter["use_regex"])
            )
        )

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        """Detected from the tokenizer's output, so that a borrowed one keeps its conventions."""
        single, pair = self._backend.encode("a"), self._backend.encode("a", "a")

        def specials(encoding: Any) -> list[list[int]]:
            runs: list[list[int]] = [[]]
            marked = zip(encoding.special_tokens_mask, encoding.ids, strict=True)
            for special, run in itertools.groupby(marked, lambda item: item[0]):
                if special:
                    runs[-1] = [token for _, token in run]
                else:
                    runs.append([])
            return runs

        if len(specials(pair)) != 3 or not all(specials(pair)) or not all(specials(single)):
            raise UserError(
                f"{self._origin} does not wrap texts in special tokens as an encoder's tokenizer does. "
                "Use a BERT-like one, or let polyenc train one."
            )
        prefix, middle, suffix = specials(pair)
        start = len(single.ids) - len(specials(single)[1])
        # A line break serves if it is a single token.
        line_break = [
            token
            for token in self._backend.encode("\n", add_special_tokens=False).ids
            if self._backend.decode([token]) == "\n"
        ]
        return SpecialTokens(
            prefix=prefix,
            middle=middle,
            suffix=suffix,
            single_suffix=specials(single)[1],
            middle_in_first_segment=pair.type_ids[start : start + len(middle)].count(0),
            label_segment=pair.type_ids[-1],
            separator=line_break[0] if line_break else suffix[-1],
        )

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _spelled_out(self, token: int) -> list[int]:
        pieces = self._ids(list(self._backend.id_to_token(token) or ""))
        return [index for piece in pieces for index in piece if not self._forbidden[index]]

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], Ints]:
        """All texts' tokens in one array, and each text's length. No special tokens are added."""
        tokens = [np.zeros(0, np.int32)]
        lengths: list[int] = []
        for start in range(0, len(texts), _ENCODE_BATCH):
            encoded = self._ids(texts[start : start + _ENCODE_BATCH])
            flat = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
            if self._forbidden[flat].any():
                # SentencePiece vocabularies hold "<s>" as an ordinary piece too.
                encoded = [
                    [i for t in ids for i in (self._spelled_out(t) if self._forbidden[t] else [t])] for ids in encoded
                ]
                flat = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
            tokens.append(flat)
            lengths += map(len, encoded)
        return np.concatenate(tokens), np.array(lengths, np.int64)

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        tokens, lengths = self.encode_flat(texts)
        ends = lengths.cumsum().tolist()
        return [tokens[start:end] for start, end in itertools.pairwise([0, *ends])]

    def offsets(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """For each text, the span of each token in its characters."""
        return [encoding.offsets for encoding in self._backend.encode_batch(texts, add_special_tokens=False)]

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._backend.decode([int(token) for token in tokens], skip_special_tokens=False)).strip()
