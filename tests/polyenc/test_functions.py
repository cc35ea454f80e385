"""`polyenc.shard`, `pretrain`, `finetune` and `evaluate`."""

import csv
import inspect
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import polyenc
from finetune.config import FinetuneConfig
from finetune.data.candidates import read_candidates
from finetune.data.examples import RowOptions, TaskOptions
from finetune.data.readers import has_validation_split, read_examples
from polyenc import Ranker, UserError
from polyenc.api import command_line
from polyenc.cli import KEYS_VARIABLE, parse
from polyenc.flags import given_settings
from pretrain.config import PretrainConfig
from shards.config import ShardConfig
from shards.text.files.splits import TEST, VALID
from shards.text.tables.in_memory import save_rows
from tests import processes
from tests.corpora import TOPICS, topic_pairs, write_lines
from tests.polyenc.test_manual import blocks
from tests.pretrain.runs import is_gone, wait_until

ROWS = list(topic_pairs(48))
QUICK = {"steps": 2, "global_batch_size": 4, "loader_workers": 0}
FUNCTIONS = {"shard": ShardConfig, "pretrain": PretrainConfig, "finetune": FinetuneConfig, "evaluate": TaskOptions}


@pytest.fixture
def forked(monkeypatch):
    """Commands start from the fork server, which saves seconds each."""
    monkeypatch.setattr(
        command_line, "run_command", lambda argv, keys, _: processes.polyenc(*argv, env={KEYS_VARIABLE: keys}).out
    )


class Parsed(Exception):
    pass


@pytest.fixture
def parsed(monkeypatch):
    """Gives what the command line's own parser makes of a call."""

    def stop(argv, keys, _):
        monkeypatch.setenv(KEYS_VARIABLE, keys)
        raise Parsed(parse(argv)[1])

    def arguments(function, *args, **keywords):
        with pytest.raises(Parsed) as raised:
            function(*args, **keywords)
        return raised.value.args[0]

    monkeypatch.setattr(command_line, "run_command", stop)
    return arguments


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_flag_and_key_is_a_keyword(name, parsed):
    function, settings = getattr(polyenc, name), FUNCTIONS[name]
    keywords = inspect.signature(function).parameters
    required = {key: "x" for key, keyword in keywords.items() if keyword.default is keyword.empty}
    # Flags for Slurm's arrays, for the terminal, and under other names.
    others = {"command", "argv", "set", "stage", "task", "dry_run", "json", "parent", "models"}
    flags = {flag for flag in vars(parsed(function, **required)) if not flag.startswith("key:")}
    assert (flags - others) | set(settings.model_fields) == set(keywords) - {"from_run", "model"}
    assert all(f"\n    {key}: " in function.__doc__ for key in keywords)
    # The defaults that `help` shows are the command's.
    args = parsed(function, **{key: keyword.default for key, keyword in keywords.items()} | required)
    needed = {key: value for key, value in {"train": "t", "data": ["d"]}.items() if key in settings.model_fields}
    assert settings.build(given_settings(args, settings) | needed).model_dump() == settings.build(needed).model_dump()


def test_values_reach_the_command_as_they_were_given(parsed):
    keys = {"lr": np.float64(1e-5), "patience": None, "augment": True, "redact": ["a,b", "-x"], "reply_role": "null"}
    args = parsed(
        polyenc.finetune, "-r.yaml", train=Path("-a b.csv"), out="--out", from_run=Path("p"), from_step=0,
        overwrite=True, epochs=None, columns={"context": "Question", "response": 2}, **keys,
    )  # fmt: skip
    assert (args.recipe, args.out, args.parent, args.from_step) == ("-r.yaml", Path("--out"), Path("p"), 0)
    assert args.overwrite and not args.verbose
    config = FinetuneConfig.build(given_settings(args, FinetuneConfig)).model_dump(exclude_unset=True)
    assert config == {**keys, "train": "-a b.csv", "columns": "context=Question,response=2"}
    for data in (Path("a"), "a", ("a",)):
        assert given_settings(parsed(polyenc.pretrain, data=data, out="o"), PretrainConfig) == {"data": ["a"]}
    args = parsed(polyenc.shard, [Path("a"), ROWS, "b"], out="o", cased=True, long_texts=False)
    assert args.inputs[::2] == ["a", "b"] and ShardConfig.build(given_settings(args, ShardConfig)).model_dump(
        exclude_unset=True
    ) == {"cased": True}
    with pytest.raises(TypeError, match="Did you mean 'epochs'"):
        polyenc.finetune(out="o", epoch=1)
    for wrong, words in ((lambda: polyenc.finetune(ROWS, out="o"), "by keyword"), (lambda: polyenc.evaluate(3), "int")):
        with pytest.raises(UserError, match=words):
            wrong()


def examples_of(path, *split, **options):
    return [
        (example.context, example.responses) for example in read_examples(str(path), TaskOptions(**options), *split)
    ]


def test_every_kind_of_data_gives_the_same_examples(tmp_path):
    rows = [*ROWS, {"context": ['고양이 "é" \u2028 좋아'], "response": "42"}]
    expected, frame = examples_of(write_lines(tmp_path / "file.jsonl", rows)), pd.DataFrame(rows)
    dataset, unused = (
        datasets.Dataset.from_list(rows),
        [pd.NaT, pd.Timestamp(0), pd.NA, np.nan, np.int8(1), {"a": None}],
    )
    kinds = {
        "list": rows,
        "generator": iter(rows),
        "frame": frame.assign(extra=(unused * 9)[: len(rows)]),
        "indexed": frame.set_index("response"),
        "from_csv": pd.read_csv(io.StringIO(frame.to_csv(index=False))),
        "arrays": dataset.to_pandas(),
        "dataset": dataset.select(range(len(rows))[::-1]).select(range(len(rows))[::-1]),
        "formatted": dataset.with_format("numpy"),
        "stream": dataset.to_iterable_dataset(),
    }
    for name, data in kinds.items():
        assert examples_of(save_rows(data, tmp_path, name), encoding="cp1252") == expected, name
    assert examples_of(save_rows(rows[:1], tmp_path, "one")) == expected[:1]

    parts = {"train": dataset.select(range(9)), "validation": dataset.select([9, 10]), "test": dataset.select([11, 12])}
    folder = save_rows(datasets.DatasetDict(parts), tmp_path, "splits")
    assert has_validation_split(str(folder), TaskOptions())
    found = [examples_of(folder), examples_of(folder, VALID), examples_of(folder, TEST)]
    assert found == [expected[:9], expected[9:11], expected[11:13]]
    for texts, ids in ((["a", "b"], [0, 1]), (pd.Series(["a", "b"]), [0, 1]), ({"x": "a", 7: "b"}, ["x", 7])):
        assert read_candidates(str(save_rows(texts, tmp_path, "pool")), RowOptions()) == dict(
            zip(ids, "ab", strict=True)
        )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "train has no rows"),
        (7, "it is a int"),
        ([("q", "a")], "row 1 of train: it is a tuple"),
        ([ROWS[0], {"context": b"bytes"}], "row 2 of train: it holds a bytes"),
        ({"question": ["q"], "answer": ["a"]}, "pandas.DataFrame"),
        (pd.DataFrame([["q", "a"]]), "needs a unique name"),
        (pd.DataFrame([["q", "a"]], columns=["text", "text"]), "needs a unique name"),
    ],
)
def test_data_that_cannot_be_read_is_refused(data, words, tmp_path):
    with pytest.raises(UserError, match=words):
        polyenc.finetune(train=data, out=tmp_path / "run")


def test_a_mistake_is_raised_in_the_commands_words_and_leaves_nothing(small_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    frame = pd.DataFrame(ROWS)
    frame.loc[2, "response"] = None
    with pytest.raises(UserError, match=r"^<train>, line 3: .*skip_bad_rows=true\.$"):
        polyenc.finetune(train=frame, out=tmp_path / "run", init=small_encoder)
    assert not list(tmp_path.iterdir())
    for name, value in {"RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="nproc=N"):
        polyenc.finetune(train=frame, out=tmp_path / "run")


@pytest.mark.parametrize("by_recipe", [False, True])
def test_rows_that_are_to_be_redacted_reach_no_disk(by_recipe, tmp_path, monkeypatch):
    rows, scratch = [{"context": "I am ann@x.org", "response": "hi ann@x.org there"}], tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def look(*_):
        (path,) = scratch.glob("*/*")
        assert str(path.readlink().readlink()).startswith("/memfd:")
        assert json.loads(subprocess.check_output(["cat", path])) == rows[0]
        raise Parsed

    monkeypatch.setattr(command_line, "run_command", look)
    (tmp_path / "recipe.yaml").write_text("redact: ['\\S+@\\S+']")
    keywords = {"recipe": tmp_path / "recipe.yaml"} if by_recipe else {"redact": [r"\S+@\S+"]}
    with pytest.raises(Parsed):
        polyenc.finetune(train=rows, out=tmp_path / "run", **keywords)
    assert list(polyenc.read_candidates(["hi ann@x.org there"], redact=[r"\S+@\S+"]).values()) == ["hi there"]


def test_an_error_shows_no_secret_of_a_key(tmp_path, capsys):
    with pytest.raises(UserError, match="pipe:curl") as raised:
        polyenc.finetune(train='pipe:curl -H "Key: sécret" x', out=tmp_path / "run", init=tmp_path, verbose=True)
    assert "cret" not in str(raised.value) + capsys.readouterr().err


def test_a_frame_trains_as_its_file_does_and_resumes(forked, small_encoder, tmp_path):
    file, frame, common = (
        write_lines(tmp_path / "train.jsonl", ROWS),
        pd.DataFrame(ROWS),
        {"init": small_encoder, **QUICK},
    )
    flags = [word for key, value in common.items() for word in (f"--{key.replace('_', '-')}", value)]
    processes.polyenc("finetune", "--train", file, "--out", tmp_path / "by-command", *flags)
    first = polyenc.finetune(train=frame, out=tmp_path / "run", **common)
    assert first.score("cats", TOPICS) == Ranker.load(tmp_path / "by-command").score("cats", TOPICS)
    printed = processes.polyenc("evaluate", first.source, "--data", file, "--candidates", file, "--json").out
    assert polyenc.evaluate(first, frame, candidates=frame) == json.loads(printed)
    # The same rows resume the run, which replaces the model that `first` came from.
    polyenc.finetune(train=ROWS, out=tmp_path / "run", **common | {"steps": 12, "lr": "auto"})
    assert json.loads((tmp_path / "run/run.json").read_text())["finished"]["step"] == 12
    first.source = str(small_encoder)
    with pytest.raises(UserError, match="trained again"):
        polyenc.evaluate(first)


@pytest.mark.slow
def test_the_python_page_runs_and_qdrant_ranks_exactly(forked, small_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("faq.csv", topic_pairs(400)), ("test.csv", topic_pairs(20))):
        pairs = [{"question": row["context"][0], "answer": row["response"]} for row in rows]
        pairs[0]["answer"] += " and so on" * 50
        pd.DataFrame(pairs).to_csv(name, index=False)
    with Path("chats.csv").open("w", newline="") as file:
        turns = (
            (number, turn) for number, row in enumerate(topic_pairs(300)) for turn in (*row["context"], row["response"])
        )
        csv.writer(file).writerows([("conversation_id", "text"), *turns])
    page = {}
    for code in blocks("docs/reference/python.md", "python"):
        code = code.replace("sentence-transformers/all-MiniLM-L6-v2", str(small_encoder))
        exec(re.sub(r'(out="runs/\w+")', r"\1, steps=3", code), page)
    assert Path("runs/replies/model/polyenc.json").exists() and page["figures"]["examples"] == 20
    ranker = page["ranker"]
    assert ranker.sparse_contexts(["cats"])[0] and len(page["points"]) > len(page["texts"])
    for context, top in (("we like cats", 1), (["old trains", "good soup"], 5), ("rain", 500)):
        expected = {result.text: result.score for result in ranker.rank(context, page["texts"], top)}
        assert dict(page["search"](context, top)) == pytest.approx(expected, abs=1e-4)


NOTEBOOK_STATE = """
import logging, multiprocessing, os, random, signal, sys, threading
import pandas as pd, polyenc, psutil, torch
def state():
    return dict(
        signals=[signal.getsignal(number) for number in signal.valid_signals()],
        blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
        environment=dict(os.environ),
        threads=(set(threading.enumerate()), torch.get_num_threads()),
        logging=(logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        streams=(sys.stdout, sys.stderr, os.getcwd()),
        random=(random.getstate(), torch.get_rng_state().tolist()),
        ranks=torch.distributed.is_initialized(),
        processes=(psutil.Process().children(), multiprocessing.get_start_method(True)),
    )
before = state()
"""


@pytest.mark.slow
def test_a_notebook_trains_twice_with_bars_and_is_left_as_it_was(small_encoder, tmp_path):
    write_lines(tmp_path / "train.jsonl", ROWS)
    # As users have it, without what the tests set to quieten libraries.
    env = {name: value for name, value in os.environ.items() if not re.search("VERBOSITY|PROGRESS|QUIET", name)}
    manager, client = start_new_kernel(cwd=str(tmp_path), env=env)

    def cell(code, interrupt_at=None):
        texts = []

        def note(message):
            nonlocal interrupt_at
            texts.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in texts[-1]:
                interrupt_at = manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=processes.TIME_LIMIT)["content"]
        return reply.get("ename") and f"{reply['ename']}: {reply['evalue']}", "".join(texts)

    try:
        assert not cell(NOTEBOOK_STATE)[0]
        call = (
            f"polyenc.finetune(train=pd.read_json('train.jsonl', lines=True), out='run', init={str(small_encoder)!r}, "
        )
        error, shown = cell(call + "steps=100_000, patience=None, nproc=2, log_steps=1)", interrupt_at="tokens/s")
        assert error == "KeyboardInterrupt: " and "2 x cpu" in shown and "with the state saved" in shown, shown
        assert re.search(r"Training \|.{20}\| \d+ of 100,000, ", shown) and "\x1e" not in shown
        saved = json.loads((tmp_path / "run/run.json").read_text())["saved_step"]
        error, shown = cell(f"ranker = {call} steps={saved + 2}, patience=None)\nprint(ranker.rank('cats', ['dogs']))")
        assert (
            not error and f"| {saved} of {saved + 2}, " in shown and "Finished" in shown and "text='dogs'" in shown
        ), shown
        changed = "print([name for name, now in state().items() if now != before[name]])"
        assert cell(changed) == (None, "[]\n")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_thread_can_shard_and_the_child_ends_with_its_caller(conversations, tmp_path, capsys):
    frame, options = pd.read_json(conversations, lines=True), {"out": tmp_path / "set", "vocab_size": 320, "workers": 1}
    options["redact"] = ["cats"]
    thread = threading.Thread(target=polyenc.shard, args=[frame], kwargs=options)
    thread.start()
    thread.join()
    assert re.search(r"read +300\n", capsys.readouterr().out)

    code = "import polyenc, sys; polyenc.shard(sys.argv[1], out=sys.argv[2])"
    with subprocess.Popen([sys.executable, "-c", code, conversations, tmp_path / "other"]) as caller:
        children = []

        def has_started():  # Importing a library may start other, short-lived processes.
            assert caller.poll() is None
            with suppress(psutil.NoSuchProcess):
                found = psutil.Process(caller.pid).children()
                children.extend(child for child in found if "polyenc.api.child" in child.cmdline())
            return children

        wait_until(has_started)
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(children[0]))
    assert not (tmp_path / "other").exists()
