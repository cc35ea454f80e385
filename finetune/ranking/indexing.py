"""Writing an index so that no text is encoded twice: not after an edit, and not after an interruption."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.formats import INDEX
from finetune.ranking.clusters import Clusters
from finetune.ranking.index import VECTORS_FILE, Index, check_files, records_of
from finetune.ranking.stored import StoredModel
from finetune.ranking.texts import Id
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError
from polyenc_core.storage import fingerprint, replacing, staged, work_folder
from shards.text.options import clean_text

BLOCK = 4096


def encode_texts(stored: StoredModel, texts: list[str]) -> NDArray[Any]:
    model, text_format = stored.model, stored.model.head_config.text_format
    if model.head_config.arch == "cross":
        return np.zeros((len(texts), 0), np.float32)
    tokens = text_format.tokenize(stored.tokenizer, map(clean_text, texts))
    distinct, indices = text_format.distinct_candidates(tokens, np.arange(len(texts)))
    return model.encode_candidates(text_format.candidates(tokens, distinct)).cpu().numpy()[indices]


def _earlier_index(stored: StoredModel, out: Path) -> Index | None:
    if not INDEX.is_at(out):
        return None
    earlier = Index.open(out)
    if earlier._model != stored.fingerprint:
        raise UserError(f"{out} was made by another model. Choose another --out, or add --overwrite.")
    check_files(out, thorough=True)  # Damage must not be copied under new checksums.
    return earlier


def _encoded_block(stored: StoredModel, texts: list[str], kept: Path) -> NDArray[Any]:
    path = kept / f"{fingerprint([stored.fingerprint, texts])}.npy"
    if path.exists():
        return np.asarray(np.load(path))
    vectors = encode_texts(stored, texts)
    with replacing(path) as aside, aside.open("wb") as file:
        np.save(file, vectors)
    return vectors


def write_index(
    stored: StoredModel, candidates: Mapping[Id, str], out: Path, approximate: bool, overwrite: bool
) -> None:
    earlier = None if overwrite else _earlier_index(stored, out)
    records, texts = records_of(candidates), list(candidates.values())
    width = 0 if stored.model.head_config.arch == "cross" else stored.model.width
    if approximate and not width:
        raise UserError(
            "A cross-encoder has no vectors to search. Index with a bi- or poly-encoder, and rank with --rerank."
        )
    if (
        earlier
        and np.array_equal(earlier._records.values, records.values)
        and approximate == (earlier._clusters is not None)
    ):
        log(f"{out} is already up to date, with {len(earlier):,} candidates.")
        return
    known = {earlier._record(row)[1]: row for row in range(len(earlier))} if earlier else {}
    sources = np.array([known.get(text, -1) for text in texts])
    old, new = np.flatnonzero(sources >= 0), np.flatnonzero(sources < 0)
    kept = work_folder(out, "encoded")
    with staged(out, INDEX) as folder:
        kept.mkdir(exist_ok=True)
        # Appending reports a full disk as an error, where a write through a memory map would crash.
        with (folder / VECTORS_FILE).open("wb") as file, ProgressBar("Encoding", len(new)) as bar:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(texts), width)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, len(texts), BLOCK):
                source = sources[start : start + BLOCK]
                block, fresh = np.empty((len(source), width), "<f4"), np.flatnonzero(source < 0)
                if earlier:
                    block[source >= 0] = earlier._vectors[source[source >= 0]]
                if len(fresh):
                    block[fresh] = _encoded_block(stored, [texts[start + place] for place in fresh], kept)
                file.write(block.tobytes())
                bar.advance(len(fresh))
        vectors = np.load(folder / VECTORS_FILE, mmap_mode="r")
        Index(records, vectors, stored.fingerprint, Clusters.of(vectors) if approximate else None)._seal(folder)
    shutil.rmtree(kept, ignore_errors=True)
    log(
        f"{out}: {len(texts):,} candidates; {len(new):,} encoded, {len(old):,} kept, {len(known) - len(old):,} removed."
    )
