"""`polyenc demo`: the real commands at tiny size. Each resumes where it stopped, and so does the demo."""

import argparse
import json
import os
import shlex
import signal
import subprocess
from functools import partial
from pathlib import Path

from polyenc.cli import Command
from polyenc.flags import path
from polyenc_core.console import say
from polyenc_core.errors import EXIT_UNFINISHED, RunFailed, UserError, writing
from polyenc_core.processes import die_with_parent, polyenc_command
from polyenc_core.storage import FolderKind, write_text
from pretrain.engine.cluster.placement import count_gpus
from pretrain.engine.cluster.stopping import SIGNALS
from pretrain.engine.saving.run_folder import RunFolder, read_log

DEMO_FOLDER = FolderKind("polyenc-demo", "demo.json", "demo")
_HELD_OUT_EVERY, _VALID_EVERY = 25, 10
_CONTEXTS = ("Hi! How are you today?", "What are you studying?", "What is your favorite movie?")
_SHARD = "--max-tokens 48 --set valid_share=0.02"
_PRETRAIN = (
    "--size tiny --steps 900 --global-batch-tokens 2048 --nproc 2 --zero-stage 2 --save-steps 200 "
    "--set valid_steps=450 --set valid_tokens=10000"
)
_FINETUNE = "--set valid_epochs=2"
_TASK_EXAMPLES, _TASK_TURNS, _VALID_TURNS_APART = 1000, 6, 12


def write_conversations(train: Path, held_out: Path, valid: Path | None = None) -> None:
    """Chit-Chat (BYU PCCL, MIT licence), split by conversation."""
    from chitchat_dataset import ConversationDataset

    lines = [json.dumps({"turns": turns}) + "\n" for turns in map(list, ConversationDataset()) if len(turns) > 1]
    write_text(held_out, "".join(lines[::_HELD_OUT_EVERY]))
    del lines[::_HELD_OUT_EVERY]
    if valid:  # A confidence that is fitted on conversations from pre-training comes out too high.
        talks = (json.loads(line)["turns"] for line in lines[::_VALID_EVERY])
        replies = [(turns, at) for turns in talks for at in range(1, len(turns)) if turns[at].strip()]
        rows = ({"context": turns[:at], "response": turns[at]} for turns, at in replies[::_VALID_TURNS_APART])
        write_text(valid, "".join(json.dumps(row) + "\n" for row in rows if "".join(row["context"]).strip()))
        del lines[::_VALID_EVERY]
    write_text(train, "".join(lines))


def _write_task(conversations: Path, task: Path) -> None:
    """A small task, as users have: a reply from the middle of each of the longest conversations, and what led to it."""
    dialogues = sorted((line["turns"] for line in read_log(conversations)), key=len, reverse=True)[:_TASK_EXAMPLES]
    openings = (turns[: len(turns) // 2 + 1] for turns in dialogues)
    examples = ({"context": context[-_TASK_TURNS:], "response": response} for *context, response in openings)
    write_text(task, "".join(json.dumps(example) + "\n" for example in examples if example["response"].strip()))


def _run_command(*words: object, flags: str = "", stdin: str | None = None, env: dict[str, str] | None = None) -> str:
    """Returns what it printed, if it was given `stdin`."""
    argv = [*map(str, words), *flags.split()]
    piped = "printf '%s\\n' " + shlex.join(stdin.splitlines()) + " | " if stdin else ""
    say(f"\n$ {piped}polyenc {shlex.join(argv)}")
    pipe = subprocess.PIPE if stdin else None
    child = subprocess.Popen(
        polyenc_command(argv), stdin=pipe, stdout=pipe, encoding="utf-8", env={**os.environ, **(env or {})},
        preexec_fn=partial(die_with_parent, os.getpid()),
    )  # fmt: skip
    stops: list[int] = []

    def forward_signal(number: int, _: object) -> None:
        stops.append(number)
        child.send_signal(number)

    before = {number: signal.signal(number, forward_signal) for number in SIGNALS}
    printed = child.communicate(stdin)[0]
    for number, handler in before.items():
        signal.signal(number, handler)
    if stops or child.returncode == EXIT_UNFINISHED:
        raise KeyboardInterrupt
    if child.returncode:
        raise RunFailed(f"The demo stopped, since `polyenc {argv[0]}` failed. Run the demo again to resume from there.")
    return printed or ""


def _open_folder(out: Path) -> None:
    if DEMO_FOLDER.is_at(out):
        return
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise UserError(f"{out} holds other things than a demo. Choose another --out.")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    DEMO_FOLDER.write(out, {})


def _run(args: argparse.Namespace) -> None:
    from pretrain.devices import default_device

    out: Path = args.out
    train, valid, held_out, task = (out / f"{name}.jsonl" for name in ("train", "valid", "held-out", "task"))
    tokenizer, shards, pretrained, bert, ranker, index = (
        out / name for name in ("tokenizer", "shards", "pretrain", "bert", "ranker", "index")
    )
    overwrite = " --overwrite" if args.overwrite else ""
    default_device()  # A GPU that torch cannot use would otherwise stop the demo minutes later.
    _open_folder(out)
    say("1. Text to shards. The text is Chit-Chat, unfiltered conversations between students.")
    if not (train.exists() and valid.exists() and held_out.exists()):
        write_conversations(train, held_out, valid)
    say(f"No step trains on the conversations in {valid} and {held_out}.")
    _run_command("tokenizer", train, "--out", tokenizer, flags="--vocab-size 4096" + overwrite)
    _run_command("shard", train, "--tokenizer", tokenizer, "--out", shards, flags=_SHARD + overwrite)

    say("\n2. Pre-training a tiny ModernBERT from scratch, on two ranks with ZeRO-2.")
    # Two ranks cannot share one GPU.
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""} if count_gpus() == 1 else None
    _run_command("pretrain", *_PRETRAIN.split(), "--data", shards, "--out", pretrained, flags=overwrite, env=on_cpu)
    first, *_, last = read_log(RunFolder(pretrained).validation)
    say(f"The held-out MLM loss went from {first['mlm_loss']:.2f} to {last['mlm_loss']:.2f}.")

    say("\n3. Exporting it as a standard Hugging Face model.")
    _run_command("export", pretrained, "--out", bert, flags=overwrite)

    say("\n4. Fine-tuning a ranker, and measuring it on the held-out conversations.")
    _write_task(train, task)
    flags = _FINETUNE + overwrite
    _run_command("finetune", "--train", task, "--valid", valid, "--init", bert, "--out", ranker, flags=flags)
    _run_command("evaluate", ranker, "--data", held_out)
    say("\nA model this small, trained for a few minutes, shows the pipeline and not its quality.")
    say("Pre-training has already matched replies in the same corpus, so here fine-tuning has little to add.")

    say("\n5. Indexing the replies that were said twice or more, and ranking them.")
    _run_command("index", ranker, train, "--out", index, flags="--min-count 2" + overwrite)
    answers = _run_command("rank", ranker, "--index", index, flags="--top 3", stdin="\n".join(_CONTEXTS))
    for context, answer in zip(_CONTEXTS, answers.splitlines(), strict=True):
        say(context)
        for result in json.loads(answer)["results"]:
            say(f"  {result['score']:6.2f}  {result['text'][:100]}")
    quoted = [shlex.quote(str(path)) for path in (ranker, index, out)]
    say(
        f"\nTry next:\n  polyenc rank {quoted[0]} --index {quoted[1]}    # chat with it\n"
        f"  tensorboard --logdir {quoted[2]}    # see both runs' curves\n"
        "  polyenc finetune --train faq.xlsx --out faq    # your own questions and answers"
    )


def _define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=path, default=Path("polyenc-demo"), metavar="DIR", help="Default: polyenc-demo.")
    parser.add_argument("--overwrite", action="store_true", help="Do every step again.")


DEMO = Command(_define, _run, "Run the demo again, without --overwrite, to resume it.")
