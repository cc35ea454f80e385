"""Writing an index so that no text is encoded twice: not after an edit, and not after an interruption."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from finetune.formats import INDEX
from finetune.model.cuts import warn_of_cut_candidates
from finetune.model.texts import Id
from finetune.model.towers import DualEncoder
from finetune.model.vectors import HostVectors, compact, select, to_host
from finetune.ragged import Ragged, mapped, slices
from finetune.search.index import VECTORS_FILE, Index, check_files
from finetune.search.records import Records
from finetune.sources.fine_tuned import StoredModel
from polyenc_core.arrays import Ints
from polyenc_core.console import ProgressBar, log
from polyenc_core.errors import UserError
from polyenc_core.storage import fingerprint, replacing, staged, work_folder
from shards.text.options import clean_text

BLOCK = 4096


def encode_texts(stored: StoredModel, texts: list[str]) -> HostVectors:
    """As an index holds them."""
    assert isinstance(stored.model, DualEncoder)
    tokens = stored.tokenize(map(clean_text, texts))
    distinct, indices = stored.model.text_format.distinct_candidates(tokens, np.arange(len(texts)))
    return compact(to_host(select(stored.model.encode_candidates(tokens, distinct), indices)))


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


def _by_candidate(vectors: HostVectors) -> Ragged:
    return vectors if isinstance(vectors, Ragged) else Ragged(vectors, np.arange(len(vectors) + 1))


def _encoded_block(stored: StoredModel, texts: list[str], kept: Path) -> Ragged:
    path = kept / f"{fingerprint([stored.fingerprint, texts])}.npz"
    if path.exists():
        with np.load(path) as arrays:
            return Ragged(arrays["values"], arrays["bounds"])
    vectors = _by_candidate(encode_texts(stored, texts))
    with replacing(path) as aside, aside.open("wb") as file:
        np.savez(file, values=vectors.values, bounds=vectors.bounds)
    return vectors


def _blocks(
    stored: StoredModel, texts: list[str], sources: Ints, earlier: HostVectors | None, kept: Path
) -> Iterator[Ragged]:
    """The texts' vectors, in order. `sources` has each text's row in the `earlier` vectors, or -1."""
    known = None if earlier is None else _by_candidate(earlier)
    with ProgressBar("Encoding", int((sources < 0).sum())) as bar:
        for rows in slices(len(texts), BLOCK):
            source = sources[rows]
            old, fresh = np.flatnonzero(source >= 0), np.flatnonzero(source < 0)
            parts = [] if known is None else [known.take(source[old])]
            if len(fresh):
                parts.append(_encoded_block(stored, [texts[rows.start + row] for row in fresh], kept))
            yield Ragged.joined(parts).take(np.concatenate([old, fresh]).argsort())
            bar.advance(len(fresh))


def _write_vectors(blocks: Iterable[Ragged], path: Path) -> Ragged:
    """Appending reports a full disk as an error, where a write through a memory map would crash."""
    lengths, count = [], 0
    with path.open("wb") as file:
        for block in blocks:
            lengths.append(block.lengths)
            count += len(block.values)
            # numpy pads a header so that it can be written again as the rows grow.
            header = np.lib.format.header_data_from_array_1_0(block.values)
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {**header, "shape": (count, block.values.shape[1])})
            file.seek(0, os.SEEK_END)
            file.write(block.values.tobytes())
    return Ragged.of(mapped(path), np.concatenate(lengths))


def write_index(
    stored: StoredModel, candidates: Mapping[Id, str], out: Path, approximate: bool, overwrite: bool
) -> None:
    records = Records.of(candidates, stored.answers.matches_questions)
    earlier = None if overwrite else _earlier_index(stored, out)
    if approximate:
        check_approximate(stored)
    if earlier and earlier.holds(records, approximate):
        log(f"{out} is already up to date, with {earlier.contents}.")
        return
    known = {text: row for row, text in enumerate(earlier.texts())} if earlier else {}
    texts, kept = records.texts(), work_folder(out, "encoded")
    sources = np.array([known.get(text, -1) for text in texts])
    new = (clean_text(texts[row]) for row in np.flatnonzero(sources < 0))
    warn_of_cut_candidates(
        f"this update of {out}" if earlier else out, stored.model.text_format, stored.tokenize(new).lengths
    )
    if isinstance(stored.model, DualEncoder):
        with staged(out, INDEX) as folder:
            kept.mkdir(exist_ok=True)
            known_vectors = earlier.vectors if earlier else None
            written = _write_vectors(_blocks(stored, texts, sources, known_vectors, kept), folder / VECTORS_FILE)
            vectors = written if stored.model.scoring.per_token else written.values
            index = Index.of(records, vectors, stored.fingerprint, approximate)
            index.seal(folder)
    else:
        index = Index.of(records, None, stored.fingerprint, approximate)
        index.save(out)
    shutil.rmtree(kept, ignore_errors=True)
    old = int((sources >= 0).sum())
    log(f"{out}: {index.contents}; {len(texts) - old:,} encoded, {old:,} kept, {len(known.keys() - texts):,} removed.")
