"""What `shard` and `inspect` tell about a shard set."""

import numpy as np

from polyenc_core.console import format_bytes, say, show_table, warn
from polyenc_core.storage import Json
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.text.read_stats import BAD_LINE

MANY_UNKNOWN = 0.02
MANY_CUT = 0.05
_SHOWN_PAIRS = 3


def describe_shards(shard_set: ShardSet) -> Json:
    manifest = shard_set.manifest
    splits = {name: {key: manifest[name][key] for key in ("pairs", "tokens")} for name in shard_set.splits}
    cumulative = np.cumsum(manifest["pairs_by_length"])
    return {
        "type": "shards",
        "kind": shard_set.kind,
        **{key: sum(split[key] for split in splits.values()) for key in ("pairs", "tokens")},
        **splits,
        "text_tokens": shard_set.text_tokens,
        "shards": len(shard_set.shards),
        "bytes": sum(shard.bytes for shard in shard_set.shards),
        **{key: sum(source[key] for source in manifest["sources"].values()) for key in ("read", "kept")},
        "skipped": shard_set.skipped,
        "max_tokens": shard_set.max_tokens,
        "length_percentiles": {
            str(p): int(cumulative.searchsorted(cumulative[-1] * p / 100)) for p in (5, 50, 95, 100)
        },
        "vocab_size": shard_set.tokenizer.size,
    }


def show_counts(shard_set: ShardSet) -> None:
    manifest, summary = shard_set.manifest, describe_shards(shard_set)
    rows: list[tuple[object, ...]] = []
    for name, source in manifest["sources"].items():
        rows += [(name, f"{source['unit']} read", source["read"]), ("", "kept", source["kept"])]
        rows += [("", f"skipped: {reason}", count) for reason, count in source["skipped"].items()]
    for name, label in (("train", "training"), ("valid", "validation")):
        rows += [(label, "pairs", summary[name]["pairs"]), ("", "tokens", summary[name]["tokens"])]
        rows += [("", "tokens of text, without repeats", shard_set.text_tokens)] * (name == "train")
    show_table(rows)
    say(f"{shard_set.location}: {shard_set.kind}, {summary['shards']} tars, {format_bytes(summary['bytes'])}")
    for source in manifest["sources"].values():
        if source["bad_lines"]:
            warn(
                f"{source['skipped'].get(BAD_LINE, 0):,} bad lines were skipped. The first:\n  "
                + "\n  ".join(source["bad_lines"])
            )
    unknown = manifest["counts"].get("unknown_tokens", 0) / (manifest["counts"].get("text_tokens") or 1)
    if unknown > MANY_UNKNOWN:
        warn(
            f"{unknown:.0%} of the tokens are unknown to this tokenizer. Choose one for the text's language, "
            "or leave out --tokenizer."
        )
    if manifest["settings"].get("long_texts") and not manifest["counts"].get("prose_pairs"):
        warn("--long-texts changes only prose, and these inputs are conversations, whose contexts fill a pair anyway.")
    if (cut := manifest["counts"].get("cut_pairs", 0)) > MANY_CUT * summary["pairs"]:
        warn(
            f"In {cut:,} of the {summary['pairs']:,} pairs ({cut / summary['pairs']:.0%}) a text is cut to fit "
            f"{shard_set.max_tokens} tokens. To keep more of them, raise --max-tokens."
        )
    if not summary["valid"]["pairs"] and manifest["settings"].get("valid_share"):
        warn("There are too few documents to hold one out, so training will have no validation.")


def show_contents(shard_set: ShardSet) -> None:
    percentiles = describe_shards(shard_set)["length_percentiles"]
    say("Pair length in tokens: " + ", ".join(f"{p}% up to {length}" for p, length in percentiles.items()))
    stream = PairStream([shard_set], _SHOWN_PAIRS * shard_set.max_tokens, seed=0)
    batch = stream.first_step_without_repeats(0, 1, masks=False, false_labels=False)
    for tokens in np.split(batch.tokens, batch.lengths.cumsum()[:-1])[:_SHOWN_PAIRS]:
        say("\n" + shard_set.tokenizer.decode(tokens))
