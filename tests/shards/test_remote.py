"""Shard sets at URLs, against a server on loopback that misbehaves."""

import functools
import http.server
import json
import os
import shutil
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

from polyenc_core.errors import UserError
from shards import remote
from shards.remote import ShardCache
from shards.shard_set import ShardSet
from shards.stream.batches import PairStream
from tests.processes import on_ranks, polyenc, refusal
from tests.shards.sets import build, contents, manifest_of, sequences_of

STEPS = 20
FIRST = "train-000000.tar"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].lstrip("/")
        self.server.requests[name] += 1
        self.server.on_request(name)
        fault = self.server.faults[name].pop(0) if self.server.faults[name] else None
        path = self.server.folder / name
        if not path.is_file():
            self.send_error(404)
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault != "hang up":
            content = path.read_bytes()
            self.send_response(200)
            if fault != "stop silently":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({None: content, "garble": content[::-1]}.get(fault, content[: len(content) // 2]))
            if fault == "stall":
                self.server.closing.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(finished_set, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0,) * len(remote.RETRY_PAUSES))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = shutil.copytree(finished_set, tmp_path / "served")
        server.requests, server.faults, server.closing = Counter(), defaultdict(list), threading.Event()
        server.on_request = lambda name: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=functools.partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def finish_prefetching():
    for thread in threading.enumerate():
        if thread.name == "prefetch":
            thread.join(60)


def batches(location, cache=None, gigabytes=1.0):
    stream = PairStream([ShardSet(str(location), ShardCache(str(cache), gigabytes))], 1500, seed=0)
    found = [sequences_of(stream.batch(step)) for step in range(STEPS)]
    finish_prefetching()
    return found


def cached(folder):
    return [path for path in (folder / "shard-cache").iterdir() if path.name != "lock"]


def test_dropped_connections_change_nothing(server, finished_set, tmp_path):
    faults = ["hang up", "drop", "stop silently", "garble", 429, 503]
    server.faults.default_factory = lambda: list(faults)
    assert batches(server.url, tmp_path) == batches(finished_set)
    assert set(server.requests.values()) == {len(faults) + 1}


def test_a_silent_server_is_given_up_and_asked_again(server, finished_set, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 1.0)
    server.faults[FIRST] = ["stall"]
    assert batches(server.url, tmp_path) == batches(finished_set)
    assert server.requests[FIRST] >= 2


def test_other_kinds_of_url(server, finished_set, tmp_path):
    urls = [server.folder.as_uri(), f"pipe:cat {server.folder}/{{}}", f"{server.url}/{{}}?signature=x"]
    assert [batches(url, tmp_path / str(n)) for n, url in enumerate(urls)] == [batches(finished_set)] * 3
    with pytest.raises(UserError, match="write pipe:COMMAND"):
        ShardSet("unknown://set")


def test_the_processes_of_a_node_fetch_each_shard_once(server, finished_set, tmp_path):
    assert on_ranks(2, batches, server.url, tmp_path) == [batches(finished_set)] * 2
    assert {count for name, count in server.requests.items() if name.endswith(".tar")} == {1}


def test_the_cache_keeps_to_its_bound(server, finished_set, tmp_path):
    sizes = [shard["bytes"] for shard in manifest_of(finished_set)["train"]["shards"]]
    limit = 2 * max(sizes)
    shard_set = ShardSet(server.url, ShardCache(str(tmp_path), limit / 1e9))
    assert sum(sizes) > limit
    for number in [*range(shard_set.splits["train"].first_blocks[-1])] * 2:
        shard_set.read_block("train", number)
        assert 0 < sum(path.stat().st_size for path in cached(tmp_path)) <= limit
    assert server.requests[FIRST] == 2


def test_different_shards_download_at_once_within_the_bound(server, tmp_path):
    shards = ShardSet(server.url).splits["train"].shards[:4]
    limit = 2.2 * max(shard.bytes for shard in shards)
    cache, two_at_once, sizes = ShardCache(str(tmp_path), limit / 1e9), threading.Barrier(2, timeout=30), []
    (tmp_path / "shard-cache").mkdir()
    (tmp_path / "shard-cache" / f"{'0' * 64}.{int(limit)}.download").write_text("of a process that was killed")

    def on_request(_):
        two_at_once.wait()
        names = {path.name.partition(".")[0] for path in cached(tmp_path)}
        sizes.append(sum(shard.bytes for shard in shards if shard.sha256 in names))
        two_at_once.wait()

    def fetch(shard):
        with cache.open(f"{server.url}/{shard.name}", shard.bytes, shard.sha256) as file:
            return file.read()

    server.on_request = on_request
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, shards)) == [(server.folder / shard.name).read_bytes() for shard in shards]
    assert len(sizes) == 4 and max(sizes) <= limit
    assert [path.suffix for path in cached(tmp_path)] == [".tar"] * 2


@pytest.mark.parametrize(("gigabytes", "is_prefetched"), [(1, True), (1e-6, False)])
def test_a_shard_arrives_before_it_is_read_if_the_cache_has_room(server, tmp_path, gigabytes, is_prefetched):
    shard_set = ShardSet(server.url, ShardCache(str(tmp_path), gigabytes))
    split, read_block, was_there = shard_set.splits["train"], shard_set.read_block, {}

    def noting(name, block):
        sha256 = split.shards[split.shard_of(block)].sha256
        was_there.setdefault(sha256, (tmp_path / "shard-cache" / f"{sha256}.tar").exists())
        return read_block(name, block)

    shard_set.read_block = noting
    stream = PairStream([shard_set], shard_set.max_tokens, seed=0)
    for step in range(split.tokens.sum() // shard_set.max_tokens):
        stream.batch(step)
        finish_prefetching()
    assert list(was_there.values())[1:] == [is_prefetched] * (len(split.shards) - 1) != []
    assert {server.requests[shard.name] for shard in split.shards} == {1} or not is_prefetched


def test_two_sets_with_the_same_file_names_share_a_cache(server, conversations, tmp_path):
    other = build(conversations, server.folder / "other", max_tokens=48, seed=1)
    assert batches(server.url, tmp_path) != batches(f"{server.url}/other", tmp_path) == batches(other)


def test_a_cached_copy_that_went_bad_is_fetched_again(server, tmp_path):
    expected = batches(server.url, tmp_path)
    for path in cached(tmp_path):
        path.write_bytes(path.read_bytes()[:600])
    assert batches(server.url, tmp_path) == expected


@pytest.mark.parametrize(
    ("fault", "cause", "exit_code"),
    [("drop", "status 18", 1), (502, "answered 502", 1), ("garble", "damaged", 2), (None, "no such file", 2)],
)
def test_a_shard_that_never_arrives_is_named(server, tmp_path, fault, cause, exit_code):
    server.faults[FIRST] = [fault] * 99
    if fault is None:
        (server.folder / FIRST).unlink()
    with pytest.raises(UserError, match=f"Cannot fetch {server.url}/{FIRST}: .*{cause}") as caught:
        ShardSet(server.url, ShardCache(str(tmp_path))).read_block("train", 0)
    assert caught.value.exit_code == exit_code
    assert "curl" not in str(caught.value)  # Its command line can hold an access token.
    assert not cached(tmp_path)


def test_verifying_looks_at_the_servers_copy(server, tmp_path):
    shard_set = ShardSet(server.url, ShardCache(str(tmp_path)))
    shard_set.verify()
    (server.folder / FIRST).write_bytes(bytes(10**6))
    with pytest.raises(UserError, match=f"{FIRST}: what arrives is damaged"):
        shard_set.verify()


SECRET = "s3cr3t"


def addresses_with_secrets(server):
    return [
        f"{server.url}/{{}}?signature={SECRET}",
        server.url.replace("//", f"//me:{SECRET}@"),
        f"pipe:env TOKEN={SECRET} cat {server.folder}/{{}}",
    ]


def test_a_failed_download_names_the_file_but_no_secret(server, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (2,))  # Long enough for a warning.
    (server.folder / FIRST).unlink()
    answers = [("the server answered 503", True)]
    real = remote._failure_of
    monkeypatch.setattr(remote, "_failure_of", lambda *failure: answers.pop() if answers else real(*failure))
    for address in addresses_with_secrets(server):
        with pytest.raises(UserError, match=f"Cannot fetch .*{FIRST}") as caught:
            ShardSet(address, ShardCache(str(tmp_path))).read_block("train", 0)
        assert SECRET not in str(caught.value)
    err = capfd.readouterr().err
    assert "trying again" in err and SECRET not in err


def test_a_run_prints_and_stores_no_secret(server, tmp_path):
    addresses, run = addresses_with_secrets(server), tmp_path / "run"
    keys = ["--size", "tiny", "--steps", 1, "--global-batch-tokens", 512, "--set", f"cache_dir={tmp_path}"]
    argv = ["pretrain", "--data", *addresses, "--out", run, *keys, "--set", "valid_tokens=200"]
    for ended in (polyenc(*argv, "--dry-run"), polyenc("inspect", addresses[0])):
        assert "signature" not in ended.out and "?***" in ended.out and SECRET not in ended.out + ended.err
    assert SECRET not in polyenc(*argv).err
    stored = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert sum(b"pipe:env ***" in content for content in stored) == 2  # config.yaml, and TensorBoard's copy.
    assert not any(SECRET.encode() in content for content in stored)

    as_recipe = ["pretrain", run / "config.yaml", "--out", run]
    assert "Give the whole URL with --data" in refusal(*as_recipe)
    assert "already finished" in polyenc(*as_recipe, "--data", *addresses).err


def test_an_address_in_the_wrong_place_is_refused_without_its_secret(server, tmp_path, capsys, monkeypatch):
    from polyenc.cli import main

    monkeypatch.setattr("os.environ", dict(os.environ))  # The command sets variables.
    out = ["--out", str(tmp_path / "out")]
    for address in addresses_with_secrets(server):
        for argv in (["shard", address, *out], ["export", address, *out], ["doctor", "x", address]):
            assert main([*argv, "--verbose"]) == 2
            err = capsys.readouterr().err
            assert "***" in err and SECRET not in err


@pytest.mark.parametrize(
    ("scheme", "said", "code", "attempts"),
    [
        ("gs", "BucketNotFoundException: 404 gs://bucket bucket does not exist.", 1, 1),
        ("gs", "CommandException: No URLs matched: gs://bucket/set/manifest.json", 1, 1),
        ("gs", "ServiceException: 503 Backend Error", 1, 8),
        ("pipe", "cat: set/manifest.json: No such file or directory", 1, 1),
        ("pipe", "fatal error: An error occurred (403) when calling the HeadObject operation", 1, 1),
        ("pipe", "sh: 1: rclone: not found", 127, 1),
        ("pipe", "ssh: connect to host store port 22: Connection timed out", 255, 8),
    ],
)
def test_a_program_is_run_again_only_after_a_transient_error(server, saved, monkeypatch, scheme, said, code, attempts):
    program = saved(f"#!/bin/sh\necho >> $0.calls; echo '{said}' >&2; exit {code}\n", "bin/gsutil")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    with pytest.raises(UserError, match="Cannot fetch") as caught:
        ShardSet("gs://bucket/set" if scheme == "gs" else f"pipe:{program} {{}}")
    assert caught.value.exit_code == (2 if attempts == 1 else 1)
    assert len(program.with_suffix(".calls").read_text()) == attempts


class HubHandler(Handler):
    """The data set me/set, as far as the Hub's file system asks."""

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.status:
            self.send_error(self.server.status)
        elif "/resolve/main/" in self.path:
            first, last = map(int, self.headers.get("Range", f"bytes=0-{2**40}").removeprefix("bytes=").split("-"))
            self.reply((self.server.folder / unquote(self.path).partition("/main/")[2]).read_bytes()[first : last + 1])
        elif "/tree/" in self.path or "/paths-info/" in self.path:
            files = contents(self.server.folder).items()
            listed = [{"type": "file", "path": name, "size": len(content), "oid": ""} for name, content in files]
            self.reply(json.dumps(listed).encode())
        else:
            self.reply(b'{"id": "me/set"}')

    do_POST = do_GET


def test_a_set_on_the_hub_is_read_and_a_wrong_address_there_is_not_retried(server, finished_set, tmp_path, monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    server.RequestHandlerClass, server.status = HubHandler, None
    HfFileSystem.clear_instance_cache()
    assert HfFileSystem().endpoint == server.url and template.startswith(server.url)
    assert batches("hf://datasets/me/set", tmp_path) == batches(finished_set)
    (server.folder / "manifest.json").unlink()
    for server.status, cause in ((None, "no such file"), (403, "403")):
        HfFileSystem.clear_instance_cache()
        with pytest.raises(UserError, match=cause) as caught:
            ShardSet("hf://datasets/me/set")
        assert caught.value.exit_code == 2
