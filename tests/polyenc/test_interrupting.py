"""A command that is cut short promises to resume only if it can."""

import dataclasses
import signal

import pytest

from polyenc import cli
from pretrain.engine.cluster import heartbeat, ranks
from tests.processes import started

STARTS_OVER = "starts again from the beginning"
AFTER_CTRL_C = {
    "demo": "without --overwrite, to resume",
    "tokenizer a --out b": STARTS_OVER,
    "shard a --out b": "same command resumes",
    "pretrain --out b": "folder is unchanged",
    "finetune --out b": "folder is unchanged",
    "export a --out b": STARTS_OVER,
    "evaluate a": STARTS_OVER,
    "index a b --out c": "same command resumes",
    "rank a --index b": STARTS_OVER,
    "serve a --index b": "had not started",
    "mine a --data b --out c": STARTS_OVER,
    "import-parlai a --out b": STARTS_OVER,
    "submit -- demo": "whether a job was submitted",
    "inspect a": STARTS_OVER,
    "doctor": STARTS_OVER,
}


def _interrupt_each_command():
    parse = cli.parse

    def interrupting(argv):
        command, args = parse(argv)
        return dataclasses.replace(command, run=lambda _: signal.raise_signal(signal.SIGINT)), args

    signal.signal(signal.SIGINT, signal.default_int_handler)
    cli.parse = interrupting
    return {cli.main(words.split()) for words in AFTER_CTRL_C}


def test_each_command_says_what_ctrl_c_leaves():
    assert [words.split()[0] for words in AFTER_CTRL_C] == list(cli.COMMANDS)
    with started(_interrupt_each_command) as (child,):
        ended = child.wait()
    assert ended.value == {75}, ended.err
    for line, expected in zip(ended.err.splitlines(), AFTER_CTRL_C.values(), strict=True):
        assert line.startswith("Interrupted. ") and expected in line


def _impatient(*argv):
    ranks.Heartbeat = lambda placement, _, advice: heartbeat.Heartbeat(placement, 0.3, advice)
    return cli.main(argv)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("evaluate a", STARTS_OVER),
        ("doctor", STARTS_OVER),
        ("pretrain --data a --out b", "The same command resumes from the newest checkpoint"),
        ("pretrain --data a --out b --overwrite", "The same command without --overwrite resumes"),
    ],
)
def test_a_rank_that_gives_up_on_another_gives_its_commands_advice(words, expected, tmp_path):
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "POLYENC_RENDEZVOUS": str(tmp_path / "rendezvous")}
    with started(_impatient, *words.split(), env=env, cwd=tmp_path) as (child,):
        ended = child.wait()
    last = ended.err.splitlines()[-1]
    assert ended.code == 1 and "gave up waiting" in last and expected in last, ended.err
