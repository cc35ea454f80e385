"""The manual's commands and code run as they are printed, but from a tiny encoder and for a few steps."""

import csv
import json
import random
import re
import runpy
import shlex
from pathlib import Path

import openpyxl
import pytest

from polyenc.cli import parse
from tests.corpora import TOPICS, sentence, topic_pairs, write_conversations, write_lines
from tests.processes import polyenc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("[CS]*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))


def commands(page):
    lines = "".join(blocks(page, "bash|sh")).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^|\| |\$\()polyenc (.*?)(?: > \S+|\))?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    book, rng = openpyxl.Workbook(), random.Random(0)
    book.active.append(["question", "answer"])
    for row in topic_pairs(80):
        book.active.append([row["context"][0], row["response"]])
    book.save(tmp_path / "faq.xlsx")
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        rows = [["conversation_id", "speaker", "text"]]
        for number, topic in enumerate(TOPICS * 2):
            rows += [[number, "customer", f"{sentence(rng, topic)} me@example.org"], [number, "agent", f"our {topic}"]]
        csv.writer(file).writerows(rows)
    (tmp_path / "polyenc-demo").mkdir()
    write_conversations(tmp_path / "polyenc-demo/train.jsonl", 100)
    write_lines(tmp_path / "polyenc-demo/task.jsonl", topic_pairs(80))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_page(page, encoder):
    for words in commands(page):
        if words[0] in ("demo", "submit", "serve"):  # These have tests of their own.
            continue
        words = [str(encoder) if word == "google-bert/bert-base-uncased" else word for word in words]
        if words[0] == "finetune":
            words += ["--steps", "2", "--global-batch-size", "4", *([] if "--init" in words else ["--init", encoder])]
        if words[0] == "pretrain" and "--steps" in words:
            words[at] = str(int(words[at := words.index("--steps") + 1]) // 50 - 4)
            words += ["--global-batch-tokens", "1024", "--set", "valid_tokens=1024"]
        ended = polyenc(*words, stdin="we like cats\n")
        if words[0] == "rank":
            assert json.loads(ended.out)["results"]
    for code in blocks(page, "python"):
        exec(code, {})


@pytest.mark.parametrize("page", ["README.md", "docs/start/your-data.md"])
def test_a_new_user_can_follow_the_page(page, users_folder, small_encoder, capsys):
    run_page(page, small_encoder)
    assert set(re.findall(r"\w+", capsys.readouterr().out)) & set(TOPICS)
    assert (users_folder / ("runs/ranker" if page == "README.md" else "faq") / "model/polyenc.json").exists()
    assert not [path for path in users_folder.rglob("*.jsonl") if "example.org" in path.read_text()]


@pytest.mark.slow
def test_the_walkthrough_leads_from_prose_to_an_index(users_folder, small_encoder):
    rng = random.Random(0)
    for folder in ("corpus", "best"):
        (users_folder / folder).mkdir()
        texts = (" ".join(f"{sentence(rng, topic).capitalize()}." for _ in range(30)) for topic in TOPICS * 4)
        write_lines(users_folder / folder / "texts.jsonl", ({"text": text} for text in texts))
    write_lines(users_folder / "task.jsonl", topic_pairs(80))
    write_lines(users_folder / "test.jsonl", topic_pairs(30, seed=3))
    run_page("docs/start/walkthrough.md", small_encoder)
    config = json.loads((users_folder / "runs/ranker/model/context/config.json").read_text())
    assert (config["model_type"], config["max_position_embeddings"]) == ("modernbert", 1024)
    assert json.loads(polyenc("rank", "runs/ranker", "--index", "index", stdin="cats\n").out)["results"]


def test_the_reference_of_keys_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_keys.py"))
    assert script["PAGE"].read_text(encoding="utf-8").endswith(script["MARK"] + script["generated"]()), "Run make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in commands(page):
        parse(["1" if word.startswith("$") else word for word in words])
    for target in re.findall(r"(?<!\\)\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
