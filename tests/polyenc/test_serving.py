"""`polyenc serve`, as a real process on loopback."""

import http.client
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urljoin

import pytest
from prometheus_client.parser import text_string_to_metric_families

from polyenc import Index, Ranker, read_candidates
from polyenc.cli import main
from polyenc.serving.live_index import LiveIndex
from tests.corpora import TOPICS, topic_pairs
from tests.processes import polyenc, refusal, started

REPLIES = list(dict.fromkeys(row["response"] for row in topic_pairs(80, seed=5)))


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def serve_behind_a_gate(folder, *argv):
    """The real server, whose model notes each batch and then waits while the file `gate` exists."""
    rank = Ranker.rank

    def gated(self, contexts, *args, **options):
        if contexts != [["hello"]]:  # The server tries each index on that.
            with (folder / "batches").open("a") as file:
                print(json.dumps(contexts), file=file)
            eventually(lambda: not (folder / "gate").exists())
            if any(turns[-1] == "break" for turns in contexts):
                raise RuntimeError("The model broke.")
        return rank(self, contexts, *args, **options)

    Ranker.rank = gated
    sys.exit(main(["serve", *map(str, argv)]))


class Server:
    def __init__(self, child, folder):
        self.child, self.gate, self._batches = child, folder / "gate", folder / "batches"
        eventually(lambda: child.read("out").endswith("\n") or not child.process.is_alive())
        url = re.fullmatch(r"http://127\.0\.0\.1:(\d+)\n", child.read("out"))
        assert url, child.read("err")
        self.port = int(url[1])

    def batches(self):
        return list(map(json.loads, self._batches.read_text().splitlines())) if self._batches.exists() else []

    def send(self, body, path="/rank", **headers):
        """Returns the connection, on which the answer is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *args, **headers):
        return answer_on(self.send(*args, **headers))

    def health(self):
        status, answer = self.ask(None, "/health")
        assert status == 200
        return answer

    def occupy(self):
        """Sends a request, and holds the model inside it."""
        self.gate.touch()
        before, connection = len(self.batches()), self.send({"context": "first"})
        eventually(lambda: len(self.batches()) > before)
        return connection

    def queue(self, body):
        connection = self.send(body)
        self.health()  # The event loop has then read the request.
        assert self.ask(b"{")[0] == 400  # And its text has been prepared.
        return connection


def answer_on(connection):
    with closing(connection), connection.getresponse() as response:
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


@contextmanager
def serving(folder, *argv, env=None):
    with started(serve_behind_a_gate, folder, *argv, "--port", 0, env=env) as (child,):
        yield Server(child, folder)


def assert_same(results, expected):
    expected = [item if isinstance(item, dict) else item.to_json() for item in expected]
    assert [list(own) for own in results] == [list(own) for own in expected]
    for one, other in zip(results, expected, strict=True):
        for key, value in other.items():
            assert one[key] == (pytest.approx(value, abs=1e-4) if isinstance(value, float) else value)


@pytest.fixture(scope="module")
def ranker(trained):
    return Ranker.load(trained("poly"))


@pytest.fixture(scope="module")
def index(ranker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "index"
    rows = [{"text": text, "half": str(row % 2)} for row, text in enumerate(REPLIES)]
    ranker.index(read_candidates(rows, fields="half")).save(folder)
    return folder


@pytest.fixture(scope="module")
def server(trained, index):
    limits = ("--set", "max_waiting=6", "--set", "max_batch=4", "--set", "max_body_bytes=2000", "--set", "max_top=50")
    with serving(index.parent, trained("poly"), "--index", index, "--redact", r"\S+@\S+", *limits) as running:
        yield running


def test_it_answers_as_rank_does(server, trained, index):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "good soup"}]
    bodies = [
        {"context": context} for context in ("we like cats", ["old trains", "고양이 me@example.org"], messages, " ", [])
    ]
    flags = ("--index", index, "--redact", r"\S+@\S+")
    lines = polyenc("rank", trained("poly"), *flags, stdin="".join(json.dumps(body) + "\n" for body in bodies)).out
    for body, expected in zip(bodies, map(json.loads, lines.splitlines()), strict=True):
        status, answer = server.ask(body)
        assert (status, answer.get("error")) == (400 if "error" in expected else 200, expected.get("error"))
        assert_same(answer["results"], expected["results"])
    assert "example.org" not in str(server.batches())


def test_waiting_requests_share_batches_and_too_many_are_refused_at_once(server, ranker, index):
    best = ranker.rank("dogs", REPLIES)
    bodies = [{"context": topic} for topic in TOPICS[:6]]
    bodies[1]["min_score"], bodies[2]["top"] = (best[1].score + best[2].score) / 2, 9
    bodies[3]["min_confidence"] = 1.01 * ranker.rank(TOPICS[3], REPLIES)[1].confidence
    first = server.occupy()
    waiting = list(map(server.queue, bodies))
    with closing(server.send({"context": "one too many"})) as connection, connection.getresponse() as response:
        assert (response.status, response.headers["retry-after"]) == (503, "1")
    server.gate.unlink()
    answers = [answer_on(connection)[1]["results"] for connection in (first, *waiting)][1:]
    assert [len(results) for results in answers] == [5, 2, 9, 1, 5, 5]
    for body, results in zip(bodies, answers, strict=True):
        assert_same(results, ranker.rank(**body, candidates=Index.open(index)))
    assert server.batches()[-3:] == [[["cats"], ["dogs"], ["boats"]], [["trains"]], [["apples"], ["bread"]]]


def test_requests_with_different_filters_wait_together_and_keep_their_rows(server):
    first = server.occupy()
    waiting = [server.queue({"context": "cats", "where": {"half": half}}) for half in ("0", 1, "7")]
    unknown = server.queue({"context": "cats", "where": {"tenant": "0"}})
    server.gate.unlink()
    answers = [answer_on(connection)[1]["results"] for connection in (first, *waiting)][1:]
    assert [[result["id"] % 2 for result in results] for results in answers] == [[0] * 5, [1] * 5, []]
    status, refused = answer_on(unknown)
    assert status == 400 and "no field 'tenant'" in refused["error"]


def test_no_work_is_done_for_a_client_that_has_left_and_a_fault_ends_nothing(server):
    first = server.occupy()
    server.queue({"context": "gone"}).close()
    broken = server.queue({"context": "break"})
    server.gate.unlink()
    assert [answer_on(first)[0], answer_on(broken)[0], server.ask({"context": "cats"})[0]] == [200, 500, 200]
    assert server.batches()[-2:] == [[["break"]], [["cats"]]]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "Send JSON"),
        (b"[]", 400, "Send JSON"),
        (b"", 400, "Send JSON"),
        ('{"context": "é"}'.encode("latin-1"), 400, "UTF-8"),
        (b'{"context": ' + b"[" * 900 + b"]" * 900 + b"}", 400, "Send JSON"),
        ({}, 400, '"context"'),
        ({"context": [["a batch"]]}, 400, '"context"'),
        ({"context": [{"no": "text"}]}, 400, '"context"'),
        ({"context": "a", "topk": 2}, 400, "Did you mean 'top'?"),
        ({"contxt": "a"}, 400, "no key 'contxt'"),
        ({"context": "a", "top": "2"}, 400, "top: "),
        ({"context": "a", "top": 0}, 400, "top: "),
        ({"context": "a", "top": 51}, 400, "50 or fewer"),
        ({"context": "a", "min_score": float("nan")}, 400, "min_score: "),
        ({"context": "a", "min_confidence": 90}, 400, "min_confidence: "),
        ({"context": "a" * 2000}, 413, "2,000 bytes"),
        ([b'{"context": "', b"a" * 2000, b'"}'], 413, "2,000 bytes"),  # In chunks, with no length.
        (None, 405, "POST /rank"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, body, status, words):
    code, answer = server.ask(body)
    assert (code, answer["results"]) == (status, []) and words in answer["error"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert server.ask(b"", **{"Content-Length": str(10**9)})[0] == 413


def test_without_a_token_only_local_names_are_answered(server):
    hosts = {"localhost:1": 200, "[::1]:1": 200, "pages.example": 403, "[": 403, "a_b.example": 403, "a@localhost": 403}
    assert {host: server.ask({"context": "a"}, Host=host)[0] for host in hosts} == hosts


def test_the_pages_need_no_other_host(server):
    for page in ("/", "/docs"):
        status, html = server.ask(None, page)
        assert status == 200 and not re.search(r"https?://", html)
        for link in re.findall(r'(?:src|href)="(?!data:)([^"]+)"', html):
            with closing(server.send(None, urljoin(page, link))) as connection:
                assert connection.getresponse().status == 200
    spec = server.ask(None, "/openapi.json")[1]
    operation = spec["paths"]["/rank"]["post"]
    (example,) = operation["requestBody"]["content"]["application/json"]["schema"]["examples"]
    keys = [*server.ask(example)[1]["results"][0], "question", "passage"]  # Only some results have those.
    assert sorted(keys) == sorted(spec["components"]["schemas"]["Result"]["properties"])
    assert "2,000 bytes" in operation["responses"]["413"]["description"]


def test_metrics_count_requests_by_status_and_hold_no_text(server):
    def scraped():
        text = server.ask(None, "/metrics")[1]
        assert "zebra" not in text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return Counter({(sample.name, *sample.labels.values()): sample.value for sample in samples})

    before, waiting = scraped(), server.occupy()
    assert scraped()["polyenc_requests_in_progress",] == 1
    server.gate.unlink()
    answers = [answer_on(waiting)[1], server.ask({"context": "zebra"})[1]]
    assert server.ask({"zebra": 1})[0] == 400 and server.ask(None, "/zebra")[0] == 404
    now = scraped()
    gained = now - before
    assert [gained["polyenc_requests_total", status] for status in ("200", "400", "404")] == [2, 1, 0]
    assert (gained["polyenc_request_seconds_count",], gained["polyenc_batch_size_sum",]) == (3, 2)
    confidences = sum(answer["results"][0]["confidence"] for answer in answers)
    assert gained["polyenc_top_confidence_sum",] == pytest.approx(confidences)
    assert (now["polyenc_candidates",], now["polyenc_index_is_current",]) == (len(REPLIES), 1)


def test_the_manuals_request_works(server):
    manual = (Path(__file__).parents[2] / "docs/guides/deploying.md").read_text()
    (body,) = re.findall(r"curl .*-d '(.*?)'", manual)
    shown = json.loads(re.search(r"```json\n(.*)", manual)[1])
    status, answer = server.ask(body, **{"Content-Type": "application/x-www-form-urlencoded"})
    assert status == 200 and list(map(list, answer["results"])) == [[*row, "fields"] for row in shown["results"]]


def test_a_token_a_reranker_and_a_clean_stop(trained, ranker, index, tmp_path):
    flags = ("--index", index, "--rerank", trained("cross"), "--rerank-top", 6, "--verbose")
    with serving(tmp_path, trained("poly"), *flags, env={"POLYENC_TOKEN": "s3cret\n"}) as server:
        for header in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"):
            assert server.ask({"context": "cats"}, Authorization=header)[0] == 401
        for path in ("/rank?token=s3cret&context=private", "/health?token=s3cret", "/rank/s3cret", "/rank%3Fprivate"):
            server.ask(None, path)
        assert server.health()["candidates"] == len(REPLIES) and not server.batches()
        server.gate.touch()
        headers = {"Authorization": "Bearer s3cret", "Host": "proxy.example"}
        pending = [server.send({"context": "cats", "top": top}, **headers) for top in (2, 20, 3)]
        eventually(server.batches)
        server.health()
        server.child.process.terminate()

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        eventually(is_closed)
        server.gate.unlink()
        cross, stored = Ranker.load(trained("cross")), Index.open(index)
        for top, connection in zip((2, 20, 3), pending, strict=True):
            assert_same(
                answer_on(connection)[1]["results"], ranker.rank("cats", stored, top, rerank=cross, rerank_top=6)
            )
        ended = server.child.wait()
    assert ended.code == 0 and "POST /rank" in ended.err
    assert "Traceback" not in ended.err and "s3cret" not in ended.err + ended.out and "private" not in ended.err


def test_the_index_reloads_under_load_and_a_bad_one_is_left_alone(trained, ranker, tmp_path):
    editions = [{f"{edition}/{row}": text for row, text in enumerate(REPLIES[edition::4])} for edition in range(4)]
    expected = [[result.id for result in ranker.rank("cats", texts)] for texts in editions]
    folder, seen = tmp_path / "index", []
    ranker.index(editions[0]).save(folder)
    with serving(tmp_path, trained("poly"), "--index", folder, "--set", "reload_seconds=0.02") as server:

        def edition():
            status, answer = server.ask({"context": "cats"})
            assert status == 200
            return expected.index([result["id"] for result in answer["results"]])

        def client():
            while 2 not in seen and len(seen) < 20_000:
                seen.append(edition())
                time.sleep(0.01)

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(client) for _ in range(4)]
            for number in (1, 2):
                eventually(lambda number=number: number - 1 in seen)
                ranker.index(editions[number]).save(folder)
            for running in clients:
                running.result()
        assert set(seen) == {0, 1, 2}

        def half_copied():
            ranker.index(editions[3]).save(tmp_path / "new")
            ranker.index([f"other {text}" for text in editions[3].values()]).save(tmp_path / "old")
            (tmp_path / "old/vectors.npy").replace(tmp_path / "new/vectors.npy")
            (tmp_path / "new").rename(folder)

        for spoil, cause in (
            (lambda: Ranker.load(trained("bi")).index(REPLIES).save(folder), "another model"),
            (lambda: shutil.rmtree(folder), "does not exist"),
            (half_copied, "checksum"),
        ):
            spoil()
            eventually(lambda cause=cause: cause in server.child.read("err"))
            assert edition() == 2 and not server.health()["index_is_current"]
        ranker.index(editions[3]).save(folder)
        eventually(lambda: server.health()["index_is_current"])
        assert edition() == 3
        ranker.index(editions[0]).save(tmp_path / "other")
        for path in (tmp_path / "other").iterdir():  # As `cp` does.
            (folder / path.name).write_bytes(b"")
            assert edition() == 3
            shutil.copyfile(path, folder / path.name)
            assert edition() in (3, 0)
        eventually(lambda: edition() == 0)
        os.kill(server.child.pid, signal.SIGINT)
        assert server.child.wait().code == 0


def test_a_slow_pattern_or_sender_stalls_neither_health_nor_a_stop(trained, index, tmp_path):
    flags = ("--redact", r"\w*\w*\w*\d\d", "--set", "body_seconds=2")
    with serving(tmp_path, trained("poly"), "--index", index, *flags) as server:
        slow, stalled = server.send({"context": "a" * 200_000}), server.send(b"{", **{"Content-Length": "99"})
        for _ in range(3):
            server.health()
        assert not select.select([slow.sock], [], [], 0)[0]
        assert "too long to redact" in answer_on(slow)[1]["error"] and answer_on(stalled)[0] == 408
        stalled = server.send(b"{", **{"Content-Length": "99"})
        server.health()
        server.child.process.terminate()
        time.sleep(0.3)
        os.kill(server.child.pid, signal.SIGINT)  # It does not wait any longer.
        assert answer_on(stalled)[0] in (503, 408)
        ended = server.child.wait()
    assert ended.code == 0 and "Traceback" not in ended.err


def without_the_extra(*argv):
    find = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "uvicorn" else find(name, *rest)
    sys.exit(main(list(map(str, argv))))


def test_mistakes_at_the_start(server, trained, index):
    command = ("serve", trained("poly"), "--index", index, "--port")
    assert "Choose another --port" in refusal(*command, server.port)
    assert "POLYENC_TOKEN" in refusal(*command, 0, env={"POLYENC_TOKEN": ""})
    assert "another model" in refusal("serve", trained("bi"), "--index", index, "--port", 0)
    with started(without_the_extra, *command, 0) as (child,):
        ended = child.wait()
    assert ended.code == 2 and "pip install 'polyenc[serve]'" in ended.err


def test_each_stage_of_deleting_an_index_is_noticed(ranker, tmp_path, capfd):
    ranker.index(REPLIES).save(folder := tmp_path / "index")
    live = LiveIndex(folder, lambda _: None)
    for path in folder.iterdir():
        path.unlink()
    live.refresh()
    assert not live.is_current and "does not exist" not in capfd.readouterr().err
    folder.rmdir()
    live.refresh()
    assert "does not exist" in " ".join(capfd.readouterr().err.split())
