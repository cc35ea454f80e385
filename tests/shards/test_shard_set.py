"""Opening a shard set that is damaged, or a stranger's."""

import errno
import hashlib
import io
import json
import os
import pickle
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from polyenc_core import retries
from polyenc_core.draws import derive, key_of
from polyenc_core.errors import RunFailed, UserError
from shards.build.merge import describe_split
from shards.formats import index_name
from shards.report import show_contents, show_counts
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from shards.stream.order import EpochOrder
from tests.shards.sets import manifest_of, sequences_of
from tests.shards.test_fuzz import ROUNDS, mutated, with_odd_value
from tests.shards.writers import tar

FIRST, INDEX = "train-000000.tar", "blocks/train-000000.json"
FIXTURES = Path(__file__).parents[1] / "fixtures"
NOTHING = {"pairs": 0, "tokens": 0, "shards": []}


@pytest.fixture
def folder(finished_set, tmp_path):
    return shutil.copytree(finished_set, tmp_path / "set")


def use(folder):
    """What training and `inspect` do, short of verifying."""
    shard_set = ShardSet(str(folder))
    shard_set.check_present()
    show_counts(shard_set)
    show_contents(shard_set)
    return PairStream([shard_set], shard_set.manifest["train"]["tokens"], seed=0).batch(0)


def is_usable(folder):
    try:
        use(folder)
    except UserError as error:
        assert str(folder) in str(error)
        return False
    return True


def rewrite(folder, manifest):
    (folder / "manifest.json").write_text(json.dumps(manifest))


def as_version_1(folder):
    """The manifest that lists every block."""
    manifest = manifest_of(folder)
    for shard in manifest["train"]["shards"] + manifest["valid"]["shards"]:
        shard["blocks"] = json.loads((folder / index_name(shard["name"])).read_text())
        for key in ("pairs", "tokens", "block_count", "index_sha256"):
            del shard[key]
    return {**manifest, "format_version": 1}


def flip_a_byte(path):
    content = path.read_bytes()
    at = min(2000, len(content) // 2)
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])


DAMAGE = {
    "flipped": flip_a_byte,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1500]),
    "missing": os.remove,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("name", [FIRST, INDEX, "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(folder, name, damage):
    ShardSet(str(folder)).verify()
    DAMAGE[damage](folder / name)
    for action in (use, lambda folder: ShardSet(str(folder)).verify()):
        with pytest.raises(UserError, match=f"{folder}/{name} is"):
            action(folder)


@pytest.mark.parametrize("damage", ["cut", "missing", "a pipe"])
def test_a_damaged_manifest_is_named(folder, damage):
    DAMAGE[damage](folder / "manifest.json")
    with pytest.raises(UserError, match=rf"{folder}.*manifest\.json"):
        use(folder)


@pytest.mark.parametrize(
    ("version", "fingerprint", "checksum"),
    [
        ("version-1", "9dea3fa75f12e4e1afd9b25830ba9fc1", 832353204),
        ("version-3", "12b6c51dd629544e203bfc783c084c28", 1537140945),
    ],
)
def test_a_stored_set_gives_the_pairs_that_it_gave(version, fingerprint, checksum):
    shard_set = ShardSet(str(FIXTURES / version / "shards"))
    shard_set.verify()
    tokens = PairStream([shard_set], 2000, seed=0).batch(3, masks=False, false_labels=False).tokens
    assert (shard_set.fingerprint, zlib.crc32(tokens.tobytes())) == (fingerprint, checksum)


def test_both_versions_give_the_order_of_one_sort_of_all_blocks(finished_set, folder):
    rewrite(folder, manifest := as_version_1(folder))
    shutil.rmtree(folder / "blocks")
    shard_of = np.array([n for n, shard in enumerate(manifest["train"]["shards"]) for _ in shard["blocks"]])
    shard_key, block_key = derive(derive(key_of(5), 2), np.arange(2))[:, None]
    expected = np.lexsort((derive(block_key, np.arange(len(shard_of))), derive(shard_key, shard_of))).tolist()
    total, sets = manifest["train"]["tokens"], [ShardSet(str(path)) for path in (folder, finished_set)]
    for shard_set in sets:
        stretches = EpochOrder(shard_set.splits["train"], key_of(5), 1).stretches(2 * total, 3 * total, 0, 1)
        assert [stretch.block for stretch in stretches] == expected
    old, new = ((s.fingerprint, sequences_of(PairStream([s], 1500, seed=0).batch(9))) for s in sets)
    assert old == new


def test_a_rank_reads_only_the_indexes_of_the_shards_that_it_needs(folder):
    def first_batch():
        return sequences_of(PairStream([ShardSet(str(folder))], 48, seed=0).batch(0))

    expected, needed = first_batch(), []
    for path in sorted((folder / "blocks").iterdir()):
        content = path.read_bytes()
        path.unlink()
        try:
            assert first_batch() == expected
        except UserError:
            needed.append(path.write_bytes(content))
    assert len(needed) == 1
    with pytest.raises(UserError, match=r"blocks/train-\d+\.json is missing"):
        ShardSet(str(folder)).check_present()


def test_fuzzed_indexes(folder):
    rng, manifest, rows = random.Random(0), manifest_of(folder), json.loads((folder / INDEX).read_text())
    outcomes = set()
    for changed in [rows, rows[1:], *(with_odd_value(rows, rng) for _ in range(ROUNDS // 4))]:
        (folder / INDEX).write_bytes(content := json.dumps(changed).encode())
        manifest["train"]["shards"][0]["index_sha256"] = hashlib.sha256(content).hexdigest()
        rewrite(folder, manifest)
        outcomes.add(is_usable(folder))
    assert outcomes == {True, False}


def test_a_newer_format_is_refused(folder):
    rewrite(folder, {**manifest_of(folder), "format_version": 3})
    with pytest.raises(UserError, match=r"format version 3.*Upgrade polyenc"):
        use(folder)


def test_a_manifest_with_a_shard_left_out_is_refused(folder):
    manifest = manifest_of(folder)
    manifest["train"]["shards"].pop()
    rewrite(folder, manifest)
    with pytest.raises(UserError, match="do not add up"):
        use(folder)


@pytest.mark.parametrize("key", ["name", "sha256"])
@pytest.mark.parametrize("value", ["../{name}", "{folder}/{name}", "pipe:cat {name}", "{name}; true", "{name}\n"])
def test_no_path_or_command_is_taken_from_a_manifest(folder, key, value):
    manifest = manifest_of(folder)
    shard = manifest["train"]["shards"][0]
    shard[key] = value.format(name=shard[key], folder=folder)
    rewrite(folder, manifest)
    with pytest.raises(UserError, match=rf"manifest\.json is damaged \(train\.shards\.0\.{key}"):
        ShardSet(str(folder))


def with_only_block(folder, manifest, members):
    """Make these members the set's training data, with checksums that agree."""
    content = (
        members if isinstance(members, bytes) else tar((f"train-0.{name}", data) for name, data in members.items())
    )
    (folder / FIRST).write_bytes(content)
    pairs, tokens = manifest["train"]["shards"][0]["blocks"][0][2:4]
    shard = {"name": FIRST, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    shard["blocks"] = [[0, len(content), pairs, tokens, zlib.crc32(content)]]
    rewrite(folder, {**manifest, "format_version": 2, "train": describe_split([shard], folder), "valid": NOTHING})


class _LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_loaded_and_no_header_believed(folder, tmp_path):
    manifest, members = as_version_1(folder), ShardSet(str(folder)).read_block("train", 0).to_sample()
    with_only_block(folder, manifest, members)
    assert is_usable(folder)
    objects, huge = io.BytesIO(), io.BytesIO()
    np.save(objects, np.array([_LeavesAMark(tmp_path / "mark")], object))
    np.lib.format.write_array_header_1_0(huge, {"descr": "<u2", "fortran_order": False, "shape": (2**40,)})
    for content in (objects.getvalue(), pickle.dumps(_LeavesAMark(tmp_path / "mark")), huge.getvalue()):
        with_only_block(folder, manifest, {**members, "tokens.npy": content})
        with pytest.raises(UserError, match=f"{FIRST} has a malformed block"):
            use(folder)
    assert not (tmp_path / "mark").exists()


def test_fuzzed_blocks(folder):
    rng, manifest, block = random.Random(0), as_version_1(folder), ShardSet(str(folder)).read_block("train", 0)
    outcomes = set()
    for _ in range(ROUNDS):
        name = rng.choice(["tokens", "lengths", "parents", "pairs"])
        array = getattr(block, name).astype(np.int32)
        array.flat[rng.randrange(array.size)] = rng.choice([-2, -1, 0, 1, 2, 40, 2**31 - 1])
        np.save(saved := io.BytesIO(), array)
        members = {**block.to_sample(), f"{name}.npy": saved.getvalue()}
        content = tar((f"train-0.{name}", data) for name, data in members.items())
        with_only_block(folder, manifest, mutated(content, rng) if rng.random() < 0.3 else content)
        outcomes.add(is_usable(folder))
    assert outcomes == {True, False}


@pytest.mark.parametrize("version", [manifest_of, as_version_1])
def test_fuzzed_manifests(folder, version):
    rng, manifest, outcomes = random.Random(0), version(folder), set()
    for _ in range(ROUNDS):
        key = rng.choice([*manifest, *["train"] * 8])
        rewrite(folder, {**manifest, key: with_odd_value(manifest[key], rng)})
        outcomes.add(is_usable(folder))
    assert outcomes == {True, False}


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_a_transient_error_is_tried_again_and_then_exits_1(finished_set, monkeypatch, number):
    real, faults, shard_set = Path.open, [], ShardSet(str(finished_set))
    expected = ShardSet(str(finished_set)).read_block("train", 0).tokens.tolist()

    def opening(self, *args, **options):
        if faults:
            raise OSError(faults.pop(), os.strerror(number), str(self))
        return real(self, *args, **options)

    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    monkeypatch.setattr(Path, "open", opening)
    for read in (lambda: shard_set.tokenizer, shard_set.check_present, shard_set.verify):
        faults += [number] * 2
        read()
        assert not faults
    faults += [number] * 5
    with pytest.raises(RunFailed, match=rf"train-000000\.tar: {os.strerror(number)}"):
        shard_set.read_block("train", 0)
    assert shard_set.read_block("train", 0).tokens.tolist() == expected
