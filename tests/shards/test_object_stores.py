"""Shards in S3, against MinIO on loopback, behind a proxy that can answer with errors."""

import functools
import gzip
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import fsspec
import pytest

from polyenc_core import retries
from polyenc_core.errors import RunFailed, UserError
from shards import remote
from shards.object_stores import ObjectStore
from shards.shard_set import ShardSet
from tests.needs import skip_unless
from tests.processes import polyenc, refusal
from tests.shards.sets import build, contents, small_blocks
from tests.shards.test_remote import batches
from tests.shards.writers import parquet

KEY, SECRET = "made-up-key", "made-up-secret"
SETTINGS = {"max_tokens": 48, "shard_size": 0.025, "valid_share": 0.1}


class Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if status := self.server.fault(self.command, self.path):
            self.send_error(status)
            return
        del self.headers["Expect"]
        store = http.client.HTTPConnection("127.0.0.1", self.server.store_port, timeout=60)
        store.request(self.command, self.path, body, dict(self.headers))
        answer = store.getresponse()
        content = answer.read()
        if self.command == "GET" and answer.status < 300 and self.server.alters(self.path):
            content = content[::-1]
        self.send_response_only(answer.status)
        for name, value in {"Content-Length": len(content), **dict(answer.getheaders())}.items():
            if name != "Transfer-Encoding" and not name.lower().startswith("x-amz-checksum"):  # As an older server.
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


def is_ready(port):
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False


@pytest.fixture(scope="module")
def minio_port(tmp_path_factory):
    skip_unless(shutil.which("minio"), "MinIO is not installed; conda-forge has it as minio-server.")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [shutil.which("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env={**env, "HOME": str(folder), "PATH": os.environ["PATH"]}) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


@pytest.fixture
def s3(minio_port, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.store_port, proxy.requests, proxy.fault = minio_port, [], lambda *_: None
        proxy.alters = lambda _: False
        proxy.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}", "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_MAX_ATTEMPTS": "1", "no_proxy": "127.0.0.1",
            "AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }  # fmt: skip
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=functools.partial(proxy.serve_forever, 0.01), daemon=True).start()
        client = fsspec.get_filesystem_class("s3")
        client.clear_instance_cache()
        monkeypatch.setattr(client, "retries", 1)  # Only polyenc's own are in question.
        proxy.client, bucket = client(use_listings_cache=False), f"bucket-{proxy.server_port}"
        proxy.client.mkdir(bucket)
        proxy.url = f"s3://{bucket}/sets/chat"
        proxy.stored = lambda: {
            name.partition("sets/chat/")[2]: proxy.client.cat_file(name) for name in proxy.client.find(proxy.url)
        }
        yield proxy
        proxy.shutdown()


@pytest.mark.slow
def test_a_set_is_written_and_read_as_a_folders(s3, conversations, finished_set, tmp_path):
    with small_blocks():
        build(conversations, s3.url, **SETTINGS)
    assert s3.stored() == contents(finished_set) and not any(tmp_path.iterdir())
    assert batches(s3.url, tmp_path) == batches(finished_set)
    with pytest.raises(UserError, match="seed: was 0, is now 1"):
        build(conversations, s3.url, **SETTINGS, seed=1)
    for name in ("tokenizer/notes.txt", "tokenizer/tokenizer_config.json"):
        s3.client.pipe_file(f"{s3.url}/{name}", b"mine")
    mine = {"tokenizer/notes.txt": b"mine", "tokenizer/tokenizer_config.json.kept": b"mine"}
    build(conversations, s3.url, overwrite=True)
    assert s3.stored() == {**contents(build(conversations, tmp_path / "local")), **mine}


@pytest.mark.slow
def test_the_commands(s3, conversations, tmp_path):
    options = {"env": s3.env, "cwd": tmp_path}
    shard = ("shard", conversations, "--out", s3.url, "--vocab-size", 400, "--max-tokens", 48)
    assert "chat-" in polyenc("submit", "--dry-run", "--array", 2, "--", *shard, **options).out
    assert s3.url in polyenc(*shard, **options).out
    assert "already finished" in polyenc(*shard, **options).err
    flags = ("--size", "tiny", "--steps", 2, "--global-batch-tokens", 512, "--set", "valid_tokens=200")
    polyenc(
        "pretrain",
        "--data",
        s3.url,
        "--out",
        "run",
        *flags,
        "--set",
        "cache_dir=cache",
        "--set",
        "loader_workers=1",
        **options,
    )
    assert "no such file" in refusal("inspect", f"{s3.url}-2", **options)
    assert "bucket does not exist" in refusal(*shard, "--out", "s3://no-bucket/set", **options)
    for key in ({"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}):
        assert "AWS_ACCESS_KEY_ID" in refusal(*shard, env=s3.env | key, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "run"]


@pytest.mark.slow
def test_inputs_are_read_from_the_store(s3, conversations, saved, tmp_path):
    lines = conversations.read_text().splitlines(keepends=True)
    files = [
        saved(gzip.compress("".join(lines[:200]).encode()), "data/train-1.jsonl.gz"),
        saved(parquet([{"text": f"Line {n} is here. It has an end."} for n in range(50)]), "data/train-2.parquet"),
        saved("".join(lines[200:]), "data/test.jsonl"),
    ]
    for path in files:
        s3.client.put_file(path, f"{s3.url}/{path.name}")
    expected, faults = contents(build(files[:2], tmp_path / "files")), [503, 429]
    s3.fault = lambda method, path: faults.pop() if faults and method == "GET" and "train-1" in path else None
    assert contents(build(f"{s3.url}/*", tmp_path / "glob")) == expected and not faults
    names = f"{s3.url}/train-{{1.jsonl.gz,2.parquet}}"
    polyenc("shard", names, "--out", "range", "--vocab-size", 500, "--set", "workers=2", env=s3.env, cwd=tmp_path)
    assert contents(tmp_path / "range") == expected
    s3.client.put_file(files[2], f"{s3.url}/{files[0].name}")
    refusals = {"/*": r"train-1\.jsonl\.gz has changed", "": "is a folder", "/x*": "matches no", "/x": "no such file"}
    for end, message in refusals.items():
        with pytest.raises(UserError, match=message):
            build(s3.url + end, tmp_path / "glob")


@pytest.mark.slow
def test_an_upload_that_breaks_shows_no_set_and_resumes(s3, conversations, finished_set):
    s3.fault = lambda method, path: 503 if method == "PUT" and "valid-000000.tar" in path else None
    with small_blocks():
        with pytest.raises(RunFailed, match=r"Cannot write .*valid-000000\.tar.*This may be a transient error"):
            build(conversations, s3.url, **SETTINGS)
        assert "manifest.json" not in s3.stored()
        faults = [429, 500]
        s3.fault = lambda method, path: faults.pop() if faults and "valid-000000.tar" in path else None
        s3.requests.clear()
        build(conversations, s3.url, **SETTINGS)
    assert not faults and not any("train-" in path for _, path in s3.requests)
    assert s3.stored() == contents(finished_set)


@pytest.mark.slow
@pytest.mark.parametrize(("status", "exit_code"), [(503, 1), (429, 1), (403, 2), (400, 2)])
def test_only_a_transient_http_error_is_tried_again(s3, status, exit_code):
    s3.fault = lambda *_: status
    for read in (lambda: ShardSet(s3.url), lambda: ObjectStore(s3.url).read("manifest.json")):
        s3.requests.clear()
        with pytest.raises(UserError) as caught:
            read()
        assert caught.value.exit_code == exit_code
        assert sum(path.endswith("manifest.json") for _, path in s3.requests) == (3 if exit_code == 1 else 1)


@pytest.mark.slow
def test_tars_that_polyenc_did_not_write_stay(s3, conversations):
    s3.client.pipe_file(f"{s3.url}/train-000000.tar", b"mine")
    with pytest.raises(UserError, match="which polyenc did not write"):
        build(conversations, s3.url, overwrite=True)


@pytest.mark.slow
def test_a_server_that_alters_uploads_is_named_and_the_build_is_kept(s3, conversations, finished_set, tmp_path):
    s3.alters = lambda path: "?" not in path
    with pytest.raises(UserError, match="alters uploads: a trial file"):
        build(conversations, s3.url, **SETTINGS)
    assert not s3.stored() and not any(tmp_path.iterdir())
    s3.alters = lambda path: "valid-000000.tar" in path
    with small_blocks(), pytest.raises(UserError, match=r"alters uploads: valid-000000\.tar"):
        build(conversations, s3.url, **SETTINGS)
    s3.alters = lambda _: False
    assert "manifest.json" not in s3.stored()
    with small_blocks(), mock.patch("shards.build.stages.build_bucket", side_effect=AssertionError):
        build(conversations, s3.url, **SETTINGS)
    assert s3.stored() == contents(finished_set)


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UserError, match=r"pip install 'polyenc\[s3\]'"):
        ShardSet("s3://bucket/set")
