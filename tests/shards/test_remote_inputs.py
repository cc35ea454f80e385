"""Inputs at URLs and in brace ranges, against a server on loopback that misbehaves."""

import base64
import functools
import gzip
import hashlib
import http.server
import re
import threading
from unittest import mock

import pytest

from polyenc_core import retries
from polyenc_core.errors import RunFailed, TransientError, UserError
from shards.build.stages import STAGES
from shards.text.files import remote_files
from shards.text.files.inputs import InputFile, expand_corpus
from shards.text.options import ReadOptions
from shards.text.tables.table import open_table
from tests.processes import polyenc, refusal
from tests.shards.sets import build, contents, manifest_of, read
from tests.shards.writers import FORMS, json_lines

DOCUMENTS = [[f"Question {n} is here.", f"Answer {n} follows it.", "That is all."] for n in range(40)]
TALKS = "talks-{08..10}.jsonl.gz"


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        server, (name, _, query) = self.server, self.path[1:].partition("?")
        login = base64.b64decode(self.headers.get("Authorization", " ").split(" ")[1]).decode()
        server.requests.append((self.command, name))
        fault = server.fault(self.command)
        if isinstance(fault, int) or not (server.folder / name).is_file() or (login, query) != server.secrets:
            return self.send_error(fault or (403 if (server.folder / name).is_file() else 404))
        whole = content = (server.folder / name).read_bytes()
        if wanted := server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = whole[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206 if wanted else 200)
        if fault != "stop silently":
            self.send_header("Content-Length", str(len(content)))
        if server.has_etags:
            self.send_header("ETag", hashlib.sha256(whole).hexdigest())
        self.end_headers()
        return self.command == "GET" and self.wfile.write(content[: len(content) // 2] if fault else content)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


def write_talks(folder, month, word="Answer"):
    rows = ({"turns": [f"{text} {month}".replace("Answer", word) for text in texts]} for texts in DOCUMENTS)
    (folder / f"talks-{month:02d}.jsonl.gz").write_bytes(gzip.compress(json_lines(rows).encode(), 0, mtime=0))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0,) * 20)
    monkeypatch.setattr(remote_files, "RANGE_BYTES", 2000)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = tmp_path / "served", f"http://127.0.0.1:{server.server_port}"
        server.requests, server.fault, server.secrets = [], lambda _: None, ("", "")
        server.has_ranges = server.has_etags = True
        server.folder.mkdir()
        for month in (8, 9, 10):
            write_talks(server.folder, month)
        threading.Thread(target=functools.partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.shutdown()


def test_urls_give_the_bytes_that_files_give_whatever_breaks(server, tmp_path):
    expected = contents(build(sorted(server.folder.iterdir()), tmp_path / "files"))
    assert contents(build(f"{server.folder.as_uri()}/{TALKS}", tmp_path / "range")) == expected
    faults = ["drop", 503, None, "stop silently", 429, None, None] * 4
    server.fault = lambda method: faults.pop() if faults and method == "GET" else None
    assert contents(build(f"{server.url}/{TALKS}", tmp_path / "urls")) == expected and not faults


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_format_reads_at_a_url_as_from_a_file(server, form):
    content = FORMS[form].content(DOCUMENTS)
    (server.folder / "input").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read(remote_files.file_at(f"{server.url}/input"))[:2] == read(server.folder / "input")[:2]


def test_stages_take_secrets_from_their_command_and_store_none(server, tmp_path, capsys):
    with (server.folder / "talks-08.jsonl.gz").open("ab") as file:
        file.write(gzip.compress(b"a bad line\n"))
    for stage in STAGES:
        server.secrets = "me:hush", f"signature=hush%2F{stage}"  # Each stage has a newly signed URL.
        url = f"{server.url.replace('//', '//me:hush@')}/{TALKS}?{server.secrets[1]}"
        if stage == "scatter":
            with pytest.raises(UserError, match=r"talks-08\.jsonl\.gz\?\*\*\* is not given"):
                build(url.replace("08..", "09.."), tmp_path / "work/set", stage)
        build(url, tmp_path / "work/set", stage)
        assert not any(b"hush" in content for content in contents(tmp_path / "work").values())
    assert "talks-08.jsonl.gz?***, line 41" in manifest_of(tmp_path / "work/set")["sources"]["jsonl"]["bad_lines"][0]
    assert "hush" not in capsys.readouterr().err


@pytest.mark.parametrize("has_etags", [True, False])
def test_an_edit_that_keeps_the_size_is_noticed(server, tmp_path, has_etags):
    server.has_etags, url = has_etags, f"{server.url}/talks-08.jsonl.gz"
    build(url, tmp_path / "finished")
    build(url, tmp_path / "set", "plan")
    write_talks(server.folder, 8, "Retort")
    for out, stage in (("set", "scatter"), ("finished", None)):
        with pytest.raises(UserError, match=r"talks-08\.jsonl\.gz has changed"):
            build(url, tmp_path / out, stage)


def test_a_build_resumes_after_an_outage_without_hashing_again(server, tmp_path):
    url = f"{server.url}/{TALKS}"
    build(url, tmp_path / "set", "plan")
    server.fault = lambda _: 503
    with pytest.raises(RunFailed, match="the server answered 503"):
        build(url, tmp_path / "set", "scatter")
    server.fault = lambda _: None
    with mock.patch("shards.build.plan.content_fingerprint", side_effect=AssertionError):
        assert manifest_of(build(url, tmp_path / "set"))["sources"]["jsonl"]["kept"] == 120


def test_an_outage_does_not_pass_for_an_empty_table(saved):
    source = InputFile(saved("question,answer\nwhy,because\n", "a.csv"), ReadOptions())
    table = open_table(source, lambda table: table.header)
    vars(table).pop("head", None)
    with mock.patch.object(source, "lines", side_effect=TransientError("It is away")), pytest.raises(TransientError):
        source.first_rows.clear()
        _ = table.head


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("talks-{10..11}.jsonl.gz", {}, r"talks-11\.jsonl\.gz: the server answered 404"),
        ("talks-08.jsonl.gz?key=hush", {}, r"gz\?\*\*\*: the server answered 403"),
        ("talks-08.jsonl.gz?id={1,2}", {}, "differ only in parts that are never stored"),
        ("talks-08.jsonl.gz", {"has_ranges": False}, "does not answer range requests"),
    ],
)
def test_a_url_that_cannot_be_read_is_refused(server, tmp_path, name, change, message):
    vars(server).update(change)
    with pytest.raises(UserError, match=message) as caught:
        build(f"{server.url}/{name}", tmp_path / "set")
    assert caught.value.exit_code == 2 and "hush" not in str(caught.value)
    assert [path.name for path in tmp_path.iterdir()] == ["served"]


def test_each_name_of_a_range_must_exist_and_a_name_may_hold_braces(saved, tmp_path):
    files = [saved("text", name) for name in ("a1", "a2", "b{1,2}", "c{")]
    assert expand_corpus([f"{tmp_path}/a{{1..2}}", *map(str, files[2:])]) == files
    with pytest.raises(UserError, match="a3 does not exist"):
        expand_corpus([f"{tmp_path}/a{{1..3}}"])
    with pytest.raises(UserError, match=r"fsspec cannot open pipe:cat \*\*\*"):
        expand_corpus(["pipe:cat a1"])


@pytest.mark.slow
def test_the_commands(server, tmp_path):
    server.secrets, url = ("", "key=hush"), f"{server.url}/{TALKS}?key=hush"
    options = {"cwd": tmp_path, "env": {"no_proxy": "127.0.0.1"}}
    assert (
        "--stage scatter"
        in polyenc("submit", "--dry-run", "--array", 2, "--", "shard", url, "--out", "set", **options).out
    )
    polyenc("tokenizer", url, "--out", "tokenizer", "--vocab-size", 320, **options)
    assert "rows read 120" in " ".join(
        polyenc("shard", url, "--tokenizer", "tokenizer", "--out", "set", **options).out.split()
    )
    assert not any(b"hush" in content for content in contents(tmp_path).values())
    assert "hush" not in refusal("shard", f"{url}-not", "--out", "other", **options)
