"""The scores of `Ranker.score` from an ONNX export, without polyenc, for candidates of one passage."""

import json
import os
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
import regex
from tokenizers import Tokenizer

folder = Path("faq-int8")
description = json.loads((folder / "polyenc.json").read_text())
design, answers = description["design"], description.get("answers", {})
layout, special, prompts = design["layout"], design["layout"]["special"], design["layout"].get("prompts", {})
space_before_text = prompts.get("space_before_text", False)
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.no_padding()
tokenizer.no_truncation()
tokenizer.encode_special_tokens = True  # A typed [SEP] stays text.
sessions = {path.stem: onnxruntime.InferenceSession(path) for path in folder.glob("*.onnx")}


def tokens(text, space=space_before_text):
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return tokenizer.encode(" " * space + text, add_special_tokens=False).ids


def run(graph, ids, **more):
    session = sessions.get(graph, sessions["context"])
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids), **more}
    outputs = session.run(None, {name: np.array([row], np.int64) for name, row in inputs.items()})
    return {output.name: value[0] for output, value in zip(session.get_outputs(), outputs, strict=True)}


def neural(turns, text):
    joined = [token for turn in turns for token in [special["separator"], *tokens(turn)]][1:]
    context = special["prefix"] + prompts.get("context_tokens", []) + joined[-layout["max_context_tokens"] :]
    space = prompts.get("space_before_candidate", space_before_text)
    candidate = prompts.get("candidate_tokens", []) + tokens(text, space)[: layout["max_candidate_tokens"]]
    if design["arch"] == "cross":
        ids = context + special["middle"] + candidate + special["suffix"]
        first = len(context) + special["middle_in_first_segment"]
        types = [0] * first + [special["label_segment"]] * (len(ids) - first)
        return run("context", ids, token_type_ids=types)["scores"]
    own = run("context", context + special["single_suffix"])
    vectors = own["context_vectors"][: own.get("context_counts")]
    products = (
        run("candidate", special["prefix"] + candidate + special["single_suffix"])["candidate_vectors"] @ vectors.T
    )
    if design["arch"] == "late":
        return products.max(1).sum()
    weights = np.exp(products - products.max())  # A bi-encoder has one product, with a weight of 1.
    return weights @ products / weights.sum()


def terms(text):
    scripts = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
    pattern = rf"(?V1)([{scripts}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{scripts}]]+)"
    for run, word in regex.findall(pattern, unicodedata.normalize("NFKC", text).casefold()):
        stem = (word.removesuffix("s") if len(word) > 3 else word)[:5] if word.isalpha() else word
        yield from (zlib.crc32(term.encode()) for term in ([stem] if word else [*run, *map(str.__add__, run, run[1:])]))


def lexical(turns, text, weights, texts, average_length, term_counts):
    known, counts = dict(map(int, pair.split(":")) for pair in term_counts.split()), Counter(terms(text))
    total, last, damping = 0, set(terms(turns[-1])), 1.2 * (0.25 + 0.75 * counts.total() / average_length)
    for term in set(terms(" ".join(turns))) & counts.keys():
        idf = np.log((texts + 1) / (known.get(term, 1) + 0.5)) / np.log(texts + 1)
        plain, cubed = weights[:2] if term in last else weights[2:]
        total += (plain * idf + cubed * idf**3) * 2.2 * counts[term] / (counts[term] + damping)
    return total


def score(turns, text):
    total = lexical(turns, text, **answers["lexicon"]) if answers.get("lexicon") else 0
    if design["arch"] != "turns":
        return total + neural(turns, text)
    weights = answers.get("turn_weights") or [1, *(round(0.5 / n, 3) for n in range(2, layout["turns"] + 1))]
    return total + sum(weight * neural([turn], text) for weight, turn in zip(weights, reversed(turns), strict=False))


print(score(["hello", "my card has not arrived"], "You can track it in the app."))
