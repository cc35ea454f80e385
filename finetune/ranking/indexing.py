"""Writing an index so that no text is encoded twice: not after an edit, and not after an interruption."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.formats import INDEX
from finetune.ragged import slices
from finetune.ranking.cuts import warn_of_cut_candidates
from finetune.ranking.index import VECTORS_FILE, Index, check_files
from finetune.ranking.model import DualEncoder
from finetune.ranking.stored import StoredModel
from finetune.ranking.texts import Id
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError
from polyenc_core.storage import fingerprint, replacing, staged, work_folder
from shards.text.options import clean_text

BLOCK = 4096


def encode_texts(stored: StoredModel, texts: list[str]) -> NDArray[Any]:
    assert isinstance(stored.model, DualEncoder)
    tokens = stored.tokenize(map(clean_text, texts))
    distinct, indices = stored.model.text_format.distinct_candidates(tokens, np.arange(len(texts)))
    return stored.model.encode_candidates(tokens, distinct).cpu().numpy()[indices]


def check_approximate(stored: StoredModel) -> None:
    if not isinstance(stored.model, DualEncoder):
        raise UserError("A cross-encoder has no vectors to search. Index with a bi- or poly-encoder, and rerank.")
    if stored.model.scoring.mean_of_products is None:
        raise UserError(f"A {stored.model.config} cannot be searched by dot products. Make an exact index instead.")


def _earlier_index(stored: StoredModel, out: Path) -> Index | None:
    if not INDEX.is_at(out):
        return None
    earlier = Index.open(out)
    if earlier.model != stored.fingerprint:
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


def _write_vectors(stored: StoredModel, texts: list[str], sources: Ints, earlier: Any, path: Path, kept: Path) -> None:
    """`sources` has each text's row in the `earlier` vectors, or -1."""
    # Appending reports a full disk as an error, where a write through a memory map would crash.
    with path.open("wb") as file, ProgressBar("Encoding", int((sources < 0).sum())) as bar:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(texts), stored.model.width)}
        np.lib.format.write_array_header_1_0(file, header)
        for rows in slices(len(texts), BLOCK):
            source = sources[rows]
            block, fresh = np.empty((len(source), stored.model.width), "<f4"), np.flatnonzero(source < 0)
            if earlier is not None:
                block[source >= 0] = earlier[source[source >= 0]]
            if len(fresh):
                block[fresh] = _encoded_block(stored, [texts[rows.start + row] for row in fresh], kept)
            file.write(block.tobytes())
            bar.advance(len(fresh))


def write_index(
    stored: StoredModel, candidates: Mapping[Id, str], out: Path, approximate: bool, overwrite: bool
) -> None:
    earlier = None if overwrite else _earlier_index(stored, out)
    if approximate:
        check_approximate(stored)
    if earlier and earlier.holds(candidates, approximate):
        log(f"{out} is already up to date, with {len(earlier):,} candidates.")
        return
    known = {text: row for row, text in enumerate(earlier.texts())} if earlier else {}
    texts, kept = list(candidates.values()), work_folder(out, "encoded")
    sources = np.array([known.get(text, -1) for text in texts])
    new = (clean_text(texts[row]) for row in np.flatnonzero(sources < 0))
    warn_of_cut_candidates(
        f"this update of {out}" if earlier else out, stored.model.text_format, stored.tokenize(new).lengths
    )
    if isinstance(stored.model, DualEncoder):
        with staged(out, INDEX) as folder:
            kept.mkdir(exist_ok=True)
            _write_vectors(stored, texts, sources, earlier and earlier.vectors, folder / VECTORS_FILE, kept)
            vectors = np.load(folder / VECTORS_FILE, mmap_mode="r")
            Index.of(candidates, vectors, stored.fingerprint, approximate).seal(folder)
    else:
        Index.of(candidates, None, stored.fingerprint, approximate).save(out)
    shutil.rmtree(kept, ignore_errors=True)
    old = int((sources >= 0).sum())
    log(f"{out}: {len(texts):,} candidates; {len(texts) - old:,} encoded, {old:,} kept, {len(known) - old:,} removed.")
