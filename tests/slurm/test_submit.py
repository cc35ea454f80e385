"""What `polyenc submit` checks and writes before Slurm has a say."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurm
from polyenc.cli import COMMANDS
from polyenc_core.errors import UserError
from polyenc_core.processes import polyenc_command
from shards.shard_set import ShardSet
from slurm.script import join
from slurm.site import Site
from tests.corpora import write_lines
from tests.needs import skip_unless
from tests.processes import polyenc, refusal

EXAMPLE_PROFILE = Path(slurm.__file__).with_name("site.yaml")


def directives(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE))


@pytest.fixture
def dry_run(no_slurm, tmp_path):
    return lambda *argv, **env: polyenc("submit", "--dry-run", *argv, env={**no_slurm, **env}, cwd=tmp_path)


def test_the_papers_run_needs_neither_slurm_nor_a_gpu_to_be_checked(dry_run, small_shards, tmp_path):
    ended = dry_run(
        "--nodes", 4, "--gpus-per-node", 8, "--", "pretrain", "reddit", "--data", small_shards, "--out", "R"
    )
    wanted = {"nodes": "4", "gpus-per-node": "8", "ntasks-per-node": "8", "requeue": "", "signal": "B:USR1@300"}
    assert wanted.items() <= directives(ended.out).items()
    assert "32 x GPU" in ended.err
    assert re.search(r"1,000 tokens a step .* --global-batch-tokens 1024000, or use 1 GPU instead of 32", ended.err)
    assert not (tmp_path / "R").exists()
    subprocess.run(["bash", "-n"], input=ended.out, text=True, check=True, timeout=60)


def test_a_branch_is_checked_against_its_parent_which_may_still_be_in_the_queue(dry_run, small_encoder):
    ended = dry_run("--", "pretrain", "--from", small_encoder.parent, "--steps", 9, "--out", "R")
    assert f"step 4 of {small_encoder.parent}" in ended.err and "--from" in ended.out
    assert "--from later" in dry_run("--after", 7, "--", "pretrain", "--from", "later", "--out", "R").out


def test_a_dry_run_of_a_sweep_prints_a_script_that_submits_each_combination(dry_run, small_encoder, tmp_path):
    sweeps = ("--sweep", "seed=1,2", "--sweep", "cache-dir=a/b,a $b", "--after", 7)
    ended = dry_run(*sweeps, "--", "pretrain", "--from", small_encoder.parent, "--out=a grid", "--steps", 9)
    assert ended.err.endswith("`polyenc inspect 'a grid'` ranks the results.\n")
    sbatch = 'sbatch() { echo "$@" $(grep -E "^(command=|#SBATCH --dependency)"); }\n'
    jobs = subprocess.check_output(["bash"], input=sbatch + ended.out, text=True, timeout=60)
    wanted = (
        r"--parsable #SBATCH --dependency=afterok:7 .* --set '?cache_dir=(.*?)'? --set seed=(.) '--out=a grid/(.*)'"
    )
    found = re.findall(wanted, jobs)
    assert [job[:2] for job in found] == [("a/b", "1"), ("a/b", "2"), ("a $b", "1"), ("a $b", "2")]
    assert len({name for *_, name in found if re.fullmatch(r"cache_dir-a_b_seed-[12]-\w{8}", name)}) == 4
    assert "is a run" in refusal("submit", "--dry-run", *sweeps, "--", "pretrain", "--out", small_encoder.parent)


def test_the_plan_warns_of_a_set_that_is_repeated_and_of_too_little_memory(dry_run, small_shards, tmp_path):
    tokens = json.loads((small_shards / "manifest.json").read_bytes())["train"]["tokens"]
    (tmp_path / "rare").symlink_to(small_shards)
    inner = ("pretrain", "--data", small_shards, "rare", "--weights", 3, 1, "--out", "R", "--steps", 52)
    inner += ("--global-batch-tokens", 4 * tokens)
    err = dry_run("--gpus-per-node", 2, "--mem", "2g", "--", *inner).err
    readings = 156 * tokens / ShardSet(str(small_shards)).text_tokens
    assert re.findall(r"reads the text of (\S+) ([\d,]+) times.*--weights.* --steps (\d+)", err) == [
        (str(small_shards), f"{readings:,.0f}", str(math.ceil(52 * 10 / readings)))
    ]
    assert "keep a GPU busy" not in err
    enough = re.search(r"--mem 2g gives it 2.1 GB.* Give --mem (\d+G)", err)[1]
    assert "--mem" not in dry_run("--gpus-per-node", 2, "--mem", enough, "--", *inner).err


def test_the_batch_size_that_a_warning_names_keeps_the_gpus_busy(dry_run, small_encoder, tmp_path):
    rows = ({"context": f"{number:4} " + "word " * 199, "response": f"{number:4} " * 8} for number in range(400))
    inner = ("finetune", "--train", write_lines(tmp_path / "train.jsonl", rows), "--init", small_encoder, "--out", "R")
    size = re.search(r"--global-batch-size (\d+), or use 1 GPU", dry_run("--gpus-per-node", 2, "--", *inner).err)[1]
    err = dry_run("--gpus-per-node", 2, "--", *inner, "--global-batch-size", size).err
    assert re.search(r"32,\d+ for each rank", err) and "warning" not in err
    # No batch of these examples is enough for eight.
    assert "32,000, use 1 GPU instead of 8." in dry_run("--gpus-per-node", 8, "--", *inner).err


@pytest.mark.slow
def test_the_job_gets_the_shells_environment_and_nothing_more(no_slurm, small_shards, tmp_path):
    """In a new process, since libraries set their variables when they are imported."""
    for name, shell in {"squeue": "", "sbatch": "/bin/cat /proc/$$/environ >environment; echo 7"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{shell}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    shell = {**no_slurm, "LANG": "C.UTF-8", "PYTHONPATH": str(EXAMPLE_PROFILE.parents[1]), "HF_HUB_VERBOSITY": "info"}
    argv = ("submit", "--gpus-per-node", "8", "--", "pretrain", "--data", str(small_shards), "--out", "R")
    subprocess.run(polyenc_command(argv), env=shell, cwd=tmp_path, check=True, timeout=240)
    assert dict(line.split("=", 1) for line in (tmp_path / "environment").read_text().split("\0")[:-1]) == shell


def test_without_sbatch_the_message_says_so(no_slurm, tmp_path):
    assert "There is no sbatch on the PATH" in refusal("submit", "--", "doctor", env=no_slurm, cwd=tmp_path)


def test_flags_win_over_the_profile_and_add_to_its_lists(dry_run):
    flags = (
        "--partition",
        "debug",
        "--setup",
        "module load gcc",
        "--env",
        "NCCL_SOCKET_IFNAME=eth0",
        "--srun",
        "label",
    )
    script = dry_run(*flags, "--gpus-per-node", 1, "--", "doctor", POLYENC_SLURM_PROFILE=str(EXAMPLE_PROFILE)).out
    wanted = {"partition": "debug", "account": "my-project", "time": "24:00:00", "mail-type": "END,FAIL"}
    assert wanted.items() <= directives(script).items()
    assert "module load cuda\nmodule load gcc\nexport NCCL_SOCKET_IFNAME=eth0\nexport GLOO_SOCKET_IFNAME=ib0" in script
    assert "--label" in script


def test_a_command_of_one_task_takes_only_what_it_can_use_from_the_profile(dry_run, conversations, tmp_path):
    (tmp_path / "site.yaml").write_text("nodes: 4\ngpus-per-node: a100:8\naccount: 007\n")
    found = directives(dry_run("--profile", "site.yaml", "--", "tokenizer", conversations, "--out", "T").out)
    assert (found["nodes"], found["ntasks-per-node"], found["account"]) == ("1", "1", "007")
    assert not {"gpus-per-node", "signal"} & found.keys()
    assert directives(dry_run("--profile", "site.yaml", "--", "doctor").out)["gpus-per-node"] == "a100:8"


def test_a_job_without_gpus_takes_the_cpu_section(dry_run, conversations, tmp_path):
    (tmp_path / "site.yaml").write_text(f"gpus_per_node: 8\n{EXAMPLE_PROFILE.read_text()}")

    def asked(*argv):
        script = dry_run("--profile", "site.yaml", *argv).out
        return [*map(directives(script).get, ("partition", "constraint", "mem", "account")), "module load" in script]

    on_cpus = ["cpu", None, "64G", "my-project", False]
    assert asked("--", "tokenizer", conversations, "--out", "T") == on_cpus
    assert asked("--gpus-per-node", 0, "--", "doctor") == on_cpus
    assert asked("--", "doctor") == ["gpu", "a100", "256G", "my-project", True]
    assert asked("--partition", "debug", "--", "tokenizer", conversations, "--out", "T") == ["debug", *on_cpus[1:]]


@pytest.mark.slow
def test_a_dry_run_of_the_paper_checks_and_lists_every_job_and_writes_nothing(conversations, task_files, tmp_path):
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "POLYENC_SLURM_PROFILE": EXAMPLE_PROFILE,
        **dict.fromkeys(("WIKIPEDIA", "BOOKS", "REDDIT"), conversations),
        "UBUNTU_TRAIN": task_files[0],
        "HEADS": "bi",
    }

    def dry_run(**more):
        command = ["bash", EXAMPLE_PROFILE.with_name("paper.sh"), "--dry-run", "the paper"]
        return subprocess.run(command, env=env | more, cwd=tmp_path, capture_output=True, text=True, timeout=400)

    ended = dry_run()
    assert ended.returncode == 0 and "warning" not in ended.stderr and not list(tmp_path.iterdir()), ended.stderr
    assert "This script" not in ended.stderr
    jobs = re.findall(r"(?m)^([a-z]+).* --partition=(\w+)", ended.stdout)
    on_gpus = ["pretrain"] * 2 + ["finetune"] * 2 + ["evaluate"]
    assert sorted(jobs) == sorted([("tokenizer", "cpu"), *[("shard", "cpu")] * 10, *((job, "gpu") for job in on_gpus)])
    mistaken = dry_run(BOOKS="boks")
    assert mistaken.returncode == 2 and "boks does not exist" in mistaken.stderr and not mistaken.stdout


def test_every_command_with_an_input_has_it_checked(no_slurm, tmp_path):
    lines = [
        "tokenizer /no/input --out O", "shard /no/input --out O", "pretrain --data /no/input --out O",
        "finetune --train /no/input --out O", "export /no/input --out O", "evaluate /no/input", "inspect /no/input",
        "index /no/input /no/input --out O", "rank /no/input --index /no/input", "serve /no/input --index /no/input",
        "mine /no/input --data /no/input --out O", "import-parlai /no/input --out O",
    ]  # fmt: skip
    assert {line.split()[0] for line in lines} == COMMANDS.keys() - {"submit", "demo", "doctor"}
    for line in lines:
        argv = ("submit", "--dry-run", "--srun", "input=none", "--", *line.split())
        assert "/no/input" in refusal(*argv, env=no_slurm, cwd=tmp_path), line


def test_inputs_of_an_after_job_may_be_missing(dry_run):
    ended = dry_run("--after", 11, "--after", 12, "--", "pretrain", "--data", "later", "--out", "R")
    assert directives(ended.out)["dependency"] == "afterok:11:12"
    assert "Unless an --after job writes later" in ended.err


def test_a_hub_model_is_fetched_into_the_jobs_cache(no_slurm, conversations, tmp_path):
    inner = ("shard", conversations, "--out", "S", "--tokenizer", "google/bert_uncased_L-2_H-128_A-2")
    argv = ("submit", "--dry-run", "--env", f"HF_HUB_CACHE={tmp_path / 'hub'}", "--", *map(str, inner))
    options = {"env": {**os.environ, **no_slurm}, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 240}
    ended = subprocess.run(polyenc_command(argv), check=False, **options)
    skip_unless("could not be fetched" not in ended.stderr, "The Hub is out of reach")
    assert ended.returncode == 0, ended.stderr
    assert list((tmp_path / "hub").rglob("vocab.txt"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name the command"),
        ("-- pretrian", "Did you mean 'pretrain'?"),
        ("--node 2 -- doctor", "Did you mean '--nodes'?"),
        ("-- pretrain redit --data SHARDS --out R", "Did you mean 'reddit'?"),
        ("-- pretrain --data nowhere --out R", "nowhere does not exist"),
        ("-- pretrain --data SHARDS --out R --set warmup=3", "Did you mean 'warmup_steps'?"),
        ("-- pretrain --data SHARDS --out R --init ./nowhere", "does not exist"),
        ("-- pretrain --data SHARDS --out TEXT/R", "is not a writable folder"),
        ("-- pretrain --data SHARDS --out R --nproc 8", "Leave out --nproc"),
        ("-- pretrain --data SHARDS --out R --dry-run", "Put --dry-run before"),
        ("--after 3 -- pretrain --data later --out R --ds-config zero9", "neither a preset nor a file"),
        ("--after 3 -- shard TEXT --tokenizer ./later --out S --format nope", "nope"),
        ("-- shard TEXT --out SHARDS", "other inputs or settings"),
        ("-- shard TEXT --out S --tokenizer SHARDS --cased", "Drop one"),
        ("--after 3 -- finetune --init ./later --train TEXT --out R --set x=1", "there is no key 'x'"),
        ("-- finetune --init ./nowhere --train TEXT --out R", "./nowhere does not exist"),
        ("-- evaluate ./nowhere --data TEXT", "./nowhere does not exist"),
        ("-- evaluate SHARDS --data TEXT --answers nowhere", "nowhere does not exist"),
        ("-- evaluate SHARDS --nproc 2", "Leave out --nproc"),
        ("-- mine SHARDS --data TEXT --format nope --out F", "no task format 'nope'"),
        ("-- index SHARDS TEXT --out I", "not a finished fine-tuned model"),
        ("-- rank SHARDS --candidates TEXT", "--srun input=FILE"),
        ("--gpus-per-node 2 -- index SHARDS TEXT --out I", "uses one GPU"),
        ("--assume I -- serve ./nowhere --index I", "./nowhere does not exist"),
        ("--assume M -- serve M --index SHARDS", "index"),
        ("--assume M -- evaluate M --rankings TEXT/F", "is not a writable folder"),
        ("--assume later -- pretrain --data latter --out R", "latter does not exist"),
        ("--nodes 2 -- shard TEXT --out S", "--array N spreads it"),
        ("--gpus-per-node 1 -- tokenizer TEXT --out T", "uses no GPU"),
        ("-- doctor --set size=tiny", "Add --train"),
        ("-- doctor --train --set lr=1", "doctor cannot set lr"),
        ("-- doctor --train --set size=huge", "cannot be 'huge'"),
        ("--array 2 -- doctor", "--array runs every stage of shard"),
        ("--sweep lr=1,2 -- doctor", "pretrain or finetune, not of doctor"),
        ("--sweep lr=1,2 -- pretrain --data SHARDS --out R --lr 3", "the command sets it too"),
        ("--sweep sed=1,2 -- finetune --train TEXT --out R", "--sweep: there is no key 'sed'. Did you mean 'seed'?"),
        ("--sweep lr=1e-3,0.001 -- pretrain --data SHARDS --out R", "has the value 0.001 twice"),
        ("--sweep lr=1 --sweep lr=2 -- pretrain --data SHARDS --out R", "names lr twice"),
        ("--sweep lr=1, -- pretrain --data SHARDS --out R", "no empty value"),
        ("--assume P --sweep lr=1,fast -- pretrain --from P --out R", "--lr cannot be 'fast'"),
        ("--assume P -- pretrain --from P --data nowhere --out R", "nowhere does not exist"),
        ("--assume P -- finetune --from P --train nowhere --out R", "nowhere does not exist"),
        ("--after last -- doctor", "is not a whole number"),
        ("--nodes 4-2 -- doctor", "smaller number first"),
        ("--time 2h -- doctor", "give minutes"),
        ("--time 5 --set warning_seconds=280 -- doctor", "Raise --time"),
        ("--env 1=2 -- doctor", "NAME=VALUE"),
        ("--setup if -- doctor", "not valid shell"),
        ("--sbatch=-N2 -- doctor", "one long option"),
        ("--sbatch gres=gpu:8 -- doctor", "Use --gpus-per-node"),
        ("--sbatch signal=TERM -- doctor", "warning_seconds"),
        ("--srun ntasks=3 -- doctor", "depends on its own --ntasks"),
        ("--profile nowhere.yaml -- doctor", "is no file"),
        ("--partition a\nb -- doctor", "line break"),
        ("-- tokenizer TEXT --out a\nb", "line break"),
        ("-- tokenizer TEXT --out a\\b", "backslash"),
    ],
)
def test_a_mistake_is_found_before_anything_is_queued(no_slurm, small_shards, conversations, tmp_path, line, message):
    words = [word for word in line.split(" ") if word]
    argv = [word.replace("SHARDS", str(small_shards)).replace("TEXT", str(conversations)) for word in words]
    assert message in refusal("submit", "--dry-run", *argv, env=no_slurm, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: gpu", "Did you mean 'partition'?"),
        ("mem: lots", "64G"),
        ("cpu: short", "cpu is a section"),
        ("cpu: {constrant: null}", "section cpu: there is no key 'constrant'"),
        ("cpu: {gpus-per-node: 1}", "for jobs without GPUs"),
    ],
)
def test_a_mistake_in_a_profile_names_the_file(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"site\.yaml.*{re.escape(message)}"):
        Site.load(tmp_path / "site.yaml", {})


@pytest.mark.parametrize(
    ("time", "seconds", "warning"),
    [
        ("4", 240, 60),
        ("1:30", 120, 30),
        ("2:00:00", 7200, 300),
        ("1-2", 93_600, 300),
        ("0-0:10", 600, 150),
        ("0", 0, 300),
    ],
)
def test_times_are_read_as_slurm_reads_them(time, seconds, warning):
    site = Site.build({"time": time})
    assert (site.limit_seconds, site.warning) == (seconds, warning)


@settings(deadline=None, derandomize=True, max_examples=40, database=None)
@given(st.lists(st.text("a \n\r\t'\"\\$`%!*#~=;한\udcff\x01"), min_size=1))
def test_bash_gets_every_word_as_it_was(words):
    line = f"printf '%s\\0' {join(words)}"
    assert "\n" not in line
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True, timeout=60).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_a_secret_reaches_the_tasks_and_only_its_owner_and_a_training_must_confirm_its_end(
    no_slurm, small_shards, tmp_path
):
    """The script runs under bash, with Slurm's programs replaced."""
    stand_ins = {
        "squeue": "",
        "scontrol": "",
        "sbatch": "cat >/dev/null; echo 7",
        "srun": 'echo "$@" >arguments; [ -z "$CONFIRM" ] || touch "$POLYENC_FINISHED_FILE"',
    }
    for name, shell in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{shell}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    env = {**no_slurm, "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
    address = f"pipe:env TOKEN=s3cr3t cat {small_shards}/{{}}"
    assert (
        "s3cr3t" not in polyenc("submit", "--", "pretrain", "--data", address, "--out", "R", env=env, cwd=tmp_path).err
    )

    def run_script(**more):
        job = {"SLURM_JOB_ID": "8", "SLURM_JOB_NUM_NODES": "1", **env, **more}
        return subprocess.run(["bash", "R/slurm/7.sbatch"], env=job, cwd=tmp_path, capture_output=True, timeout=60)

    (tmp_path / "R" / "run.json").write_text('{"finished": {"step": 1}}')  # As an earlier, shorter run left it.
    assert b"the work is not finished" in run_script().stderr
    stopped = run_script()
    assert stopped.returncode == 1 and b"'pipe:env ***'" in stopped.stderr and b"s3cr3t" not in stopped.stderr
    assert run_script(CONFIRM="1").returncode == 0
    assert address in (tmp_path / "arguments").read_text()
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("R/slurm/*.sbatch")] == [0, 0]
