"""Writing an index so that no text is encoded twice: not after an edit, and not after an interruption."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from finetune.data.faq import Id
from finetune.formats import INDEX
from finetune.model.towers import DualEncoder
from finetune.model.vectors import CandidateVectors
from finetune.ragged import mapped, slices
from finetune.search.index import VECTORS_FILE, Index, check_files
from finetune.search.records import Records
from finetune.sources.source import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from polyenc_core.storage import replacing, staged, work_folder
from shards.text.options import clean_text

BLOCK = 4096


def encode_texts(stored: StoredModel, texts: list[str]) -> CandidateVectors:
    """As an index holds them."""
    model, parts = stored.model, []
    for block in slices(len(texts), BLOCK):
        tokens = stored.tokenize(map(clean_text, texts[block]))
        distinct, indices = model.text_format.distinct_candidates(tokens, np.arange(len(tokens)))
        parts.append(model.encode_candidates(tokens, distinct).take(indices).for_index())
    return CandidateVectors.joined(parts)


def build_index(stored: StoredModel, candidates: Mapping[Id, str], approximate: bool = False) -> Index:
    """In memory."""
    if approximate:
        check_approximate(stored)
    records = Records.of(candidates, stored.answers.matches_questions, stored.split)
    return Index.of(records, encode_texts(stored, records.texts()), stored.fingerprint, approximate)


def check_approximate(stored: StoredModel) -> None:
    if not isinstance(stored.model, DualEncoder):
        raise UserError("A cross-encoder has no vectors to search. Index with another head, and rerank.")
    if not stored.model.scoring.can_approximate:
        raise UserError(f"A {stored.model.config} cannot be searched by dot products. Make an exact index instead.")


def _earlier_index(stored: StoredModel, out: Path) -> Index | None:
    if not INDEX.is_at(out):
        return None
    earlier = Index.open(out, copy=False)
    if earlier.model != stored.fingerprint:
        raise UserError(f"{out} was made by another model. Choose another --out, or add --overwrite.")
    check_files(out, thorough=True)  # Damage must not be copied under new checksums.
    return earlier


def _encoded_block(stored: StoredModel, texts: list[str], kept: Path) -> CandidateVectors:
    path = kept / f"{fingerprint([stored.fingerprint, texts])}.npz"
    if path.exists():
        with np.load(path) as arrays:
            bounds = arrays["bounds"] if stored.model.config.head.per_token else None
            return CandidateVectors(torch.from_numpy(arrays["values"]), bounds)
    vectors = encode_texts(stored, texts)
    with replacing(path) as tmp_path, tmp_path.open("wb") as file:
        np.savez(file, values=vectors.rows.numpy(), bounds=[] if vectors.bounds is None else vectors.bounds)
    return vectors


def _blocks(
    stored: StoredModel, texts: list[str], sources: Ints, earlier: Index | None, kept: Path
) -> Iterator[CandidateVectors]:
    """The texts' vectors, in order. `sources` has each text's row in the `earlier` index, or -1."""
    with ProgressBar("Encoding", int((sources < 0).sum())) as bar:
        for rows in slices(len(texts), BLOCK):
            source = sources[rows]
            old, fresh = np.flatnonzero(source >= 0), np.flatnonzero(source < 0)
            parts = [earlier.vectors.take(source[old])] if earlier else []
            if len(fresh):
                parts.append(_encoded_block(stored, [texts[rows.start + row] for row in fresh], kept))
            yield CandidateVectors.joined(parts).take(np.concatenate([old, fresh]).argsort())
            bar.advance(len(fresh))


def _write_vectors(blocks: Iterable[CandidateVectors], path: Path) -> CandidateVectors:
    """Appending reports a full disk as an error, where a write through a memory map would crash."""
    lengths, count = [], 0
    with path.open("wb") as file:
        for block in blocks:
            lengths.append(block.lengths)
            count += len(rows := block.rows.numpy())
            # numpy pads a header so that it can be written again as the rows grow.
            header = np.lib.format.header_data_from_array_1_0(rows)
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {**header, "shape": (count, rows.shape[1])})
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
    return CandidateVectors.of(torch.from_numpy(mapped(path)), np.concatenate(lengths) if block.per_token else None)


def write_index(
    stored: StoredModel, candidates: Mapping[Id, str], out: Path, approximate: bool, overwrite: bool
) -> None:
    records = Records.of(candidates, stored.answers.matches_questions, stored.split)
    earlier = None if overwrite else _earlier_index(stored, out)
    if approximate:
        check_approximate(stored)
    if earlier and earlier.holds(records, approximate):
        log(f"{out} is already up to date, with {earlier.contents}.")
        return
    known = {text: row for row, text in enumerate(earlier.texts())} if earlier else {}
    texts, kept = records.texts(), work_folder(out, "encoded")
    sources = np.array([known.get(text, -1) for text in texts])
    if not stored.answers.passages:
        new = stored.tokenize(clean_text(texts[row]) for row in np.flatnonzero(sources < 0))
        stored.model.text_format.warn_of_cuts(f"this update of {out}" if earlier else out, new, np.arange(len(new)))
    with staged(out, INDEX) as folder:
        kept.mkdir(exist_ok=True)
        vectors = _write_vectors(_blocks(stored, texts, sources, earlier, kept), folder / VECTORS_FILE)
        (index := Index.of(records, vectors, stored.fingerprint, approximate)).seal(folder)
    shutil.rmtree(kept, ignore_errors=True)
    old = int((sources >= 0).sum())
    log(f"{out}: {index.contents}; {len(texts) - old:,} encoded, {old:,} kept, {len(known.keys() - texts):,} removed.")
