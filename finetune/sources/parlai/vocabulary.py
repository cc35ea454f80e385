"""ParlAI's dictionary and its subword-nmt merges, as a Hugging Face tokenizer that gives the same ids."""

import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from finetune.sources.parlai.files import read_lines
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from shards.tokenizer import FILES, TextTokenizer

_END_OF_WORD, _CONTINUED, LINE_BREAK = "</w>", "@@", "__newln__"
_OLD_SPECIALS = ("__NULL__", "__START__", "__END__", "__UNK__")
_FEW = 0.01
# Python's \w+|[^\w\s]
_WORDS = r"[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]"


class Vocabulary(NamedTuple):
    tokenizer: TextTokenizer
    # The ids from here on are pieces that the merges make and the dictionary lacks. ParlAI reads them as unknown.
    dictionary_size: int


def _merges(model: Path) -> list[tuple[str, str]]:
    version, *lines = read_lines(model, ".dict.codecs") or [""]
    pairs = [line.strip(" ").split(" ") for line in lines]
    if version.strip() != "#version: 0.2" or any(len(pair) != 2 for pair in pairs):
        raise UserError(f"{model}.dict.codecs does not hold subword-nmt's merges, in version 0.2. Download it again.")
    return list(dict.fromkeys((left, right) for left, right in pairs))


def _piece(token: str) -> str:
    """ParlAI marks the pieces inside a word, and a BPE of `tokenizers` marks the last one.

    >>> _piece("cat@@"), _piece("s")
    ('cat', 's</w>')
    """
    return token.removesuffix(_CONTINUED) if token.endswith(_CONTINUED) else token + _END_OF_WORD


def _check_merges(pieces: list[str], merges: list[tuple[str, str]], model: Path) -> None:
    """A piece that no merge makes would never be used. A few may be left over from ParlAI's own special tokens."""
    made = {left + right for left, right in merges}
    unmade = [piece for piece in pieces if len(piece.removesuffix(_END_OF_WORD)) > 1 and piece not in made]
    if sum(not piece.startswith("__") for piece in unmade) > _FEW * len(pieces):
        raise UserError(
            f"{model}.dict was made with other merges than {model}.dict.codecs holds: none makes {len(unmade):,} of "
            "its tokens. Download both again."
        )


def _normalizer(lower_case: bool) -> normalizers.Normalizer:
    # Python's lower() has a letter of its own for a sigma that ends a word.
    lowering = [normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), normalizers.Lowercase()]
    return normalizers.Sequence([*(lowering if lower_case else []), normalizers.Replace("\n", f" {LINE_BREAK} ")])


def read_vocabulary(model: Path, options: Json) -> Vocabulary:
    null, start, end, unknown = (str(options[f"dict_{name}token"]) for name in ("null", "start", "end", "unk"))
    # ParlAI gives the first ids to these, wherever the file has them.
    special = list(dict.fromkeys((null, start, end, unknown)))
    listed = (line.split("\t")[0] for line in read_lines(model, ".dict"))
    tokens = dict.fromkeys(token.lower() if token in _OLD_SPECIALS and null.islower() else token for token in listed)
    pieces = [*special, *(_piece(token) for token in tokens if token not in special)]
    ids = {piece: index for index, piece in enumerate(pieces)}
    if len(ids) != len(pieces):
        raise UserError(f"{model}.dict was not made by ParlAI's bpe tokenizer. Give the model's own dictionary.")
    merges = _merges(model)
    _check_merges(pieces[len(special) :], merges, model)
    for left, right in merges:
        for piece in (left, right, left + right):
            ids.setdefault(piece, len(ids))

    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, end_of_word_suffix=_END_OF_WORD))
    backend.add_special_tokens(special)
    backend.normalizer = _normalizer(options["dict_lower"])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
    backend.decoder = decoders.Sequence([decoders.BPEDecoder(_END_OF_WORD), decoders.Replace(LINE_BREAK, "\n")])
    backend.post_processor = processors.TemplateProcessing(
        single=[start, "$A", end],
        pair=[start, "$A", end, f"{start}:1", "$B:1", f"{end}:1"],
        special_tokens=[(token, ids[token]) for token in dict.fromkeys((start, end))],
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "pad_token": null,
        "cls_token": start,
        "sep_token": end,
        "unk_token": unknown,
        "saved_by": "polyenc",
    }
    files = dict(zip(FILES, (backend.to_str().encode(), json.dumps(config).encode()), strict=True))
    return Vocabulary(TextTokenizer(files, model), len(pieces))
