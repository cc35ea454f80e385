"""The server's front page in real Chromium, directly and behind nginx."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from polyenc import Ranker, read_candidates
from tests.needs import skip_unless
from tests.polyenc.test_serving import REPLIES, eventually, serving

pytestmark = pytest.mark.slow
MARKUP, ARABIC = "<img src=x onerror=alert(1)><b>cats</b>", "أين طلبي 42"
NGINX = """
daemon off; master_process off; pid pid; events {{}}
http {{
  access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp;
  scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port};
    location /faq/ {{ proxy_pass http://127.0.0.1:{upstream}/; proxy_set_header Host $host; error_page 502 @gone; }}
    location @gone {{ default_type application/json; return 502 '{{"message": "Bad Gateway"}}'; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    skip_unless(path := shutil.which("chromium"), "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    yield page
    page.close()
    assert not errors


def ask(page, text):
    """The exchange's results, and its failure if it has one."""
    page.fill("#question", text)
    page.press("#question", "Enter")
    page.wait_for_selector("#ask:enabled")
    last = page.locator("section").last
    assert last.locator("h2").inner_text() == text
    return last.locator("li p").all_inner_texts(), "".join(last.get_by_role("alert").all_inner_texts())


@contextmanager
def behind_nginx(folder, upstream):
    skip_unless(nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            eventually((folder / "pid").exists, 20)
            yield f"http://127.0.0.1:{port}/faq/"
        finally:
            proxy.terminate()


def test_a_dialogue_model_holds_a_conversation_and_a_failed_turn_stays_out_of_it(page, trained, tmp_path):
    ranker = Ranker.load(trained("poly"))
    ranker.index(REPLIES).save(tmp_path / "index")
    with serving(tmp_path, trained("poly"), "--index", tmp_path / "index") as server:
        page.clock.install()
        page.goto(f"http://127.0.0.1:{server.port}")
        words = page.inner_text("body")
        assert "This is a conversation" in words and "chance that a candidate is right" in words
        assert "stands alone" not in words and "not calibrated" not in words
        (reply, *_), _ = ask(page, "we like cats")
        assert ask(page, "break") == ([], "The server cannot rank. Its log says why.")
        context = ["we like cats", reply, "old trains"]
        assert ask(page, "old trains") == ([result.text for result in ranker.rank(context, REPLIES)], "")
        assert server.batches()[-1] == [context]

        page.click("#forget")
        assert ask(page, "soup")[0] and server.batches()[-1] == [["soup"]] and page.locator("section").count() == 1

        server.gate.touch()
        page.fill("#question", "hung")
        page.press("#question", "Enter")
        eventually(lambda: server.batches()[-1][0][-1] == "hung")
        page.clock.fast_forward(31_000)
        assert "did not answer within 30 seconds" in page.get_by_role("alert").inner_text()
        assert page.input_value("#question") == "hung"
        server.gate.unlink()
    assert ask(page, "anyone?") == ([], "The server cannot be reached. Check that it is running.")


def test_behind_a_proxy_with_a_token_an_untrained_encoder_answers_single_questions(page, small_encoder, tmp_path):
    rows = [{"text": MARKUP, "city": ARABIC, "note": "", "year": "2026"}]
    Ranker.load(small_encoder).index(read_candidates(rows, fields="city,note,year")).save(tmp_path / "index")
    argv = small_encoder, "--index", tmp_path / "index", "--set", "root_path=/faq"
    with (
        serving(tmp_path, *argv, env={"POLYENC_TOKEN": "secret"}) as server,
        behind_nginx(tmp_path, server.port) as url,
    ):
        page.goto(url + "docs")
        page.get_by_text("/rank").first.wait_for()
        page.goto(url)
        words = page.inner_text("body")
        assert "stands alone" in words and "not calibrated" in words and "conversation" not in words
        assert ask(page, "cats") == ([], "This server needs its token.")
        for token in ("wrong", "비밀"):
            page.fill("#token", token)
            assert "That token is wrong" in ask(page, "cats")[1]
        page.fill("#token", "secret")
        assert ask(page, "cats") == ask(page, MARKUP) == ([MARKUP], "")
        assert server.batches()[-1] == [[MARKUP]] and not page.locator("main img, main b").count()

        facts = page.locator("small bdi")
        assert facts.all_inner_texts()[0::2] == ["share", "score", "id", "city", "year"]
        lefts = [fact.bounding_box()["x"] for fact in facts.all()]
        assert lefts == sorted(lefts)

        server.child.process.kill()
        server.child.process.join()
        assert ask(page, "dogs") == ([], "A proxy answered in the server's place, with HTTP 502.")
        assert not page.locator("li").count()
