"""Jobs on a real Slurm. Most of the time goes on waiting, so the slow jobs are queued first and looked at last."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import slurm
from polyenc_core.processes import polyenc_command
from pretrain.engine.cluster.placement import meeting_point
from pretrain.engine.saving.run_folder import RunFolder, read_log
from tests.gpu import stand_in
from tests.processes import polyenc, refusal

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(1800)]

AWKWARD = "a b 'c' \"d\" $HOME `e` %j #f;*한글"
STEPS = 150
SMALL = ("--size", "tiny", "--global-batch-tokens", 256, "--log-steps", 1)
# Where only the script's own decisions are at stake, a launcher stands where Python would, which saves its start-up.
REPORT = """import json, os, sys
with open("report-{SLURM_JOB_ID}-{SLURM_PROCID}".format_map(os.environ), "w") as file:
    json.dump([sys.argv[4:], dict(os.environ), os.getcwd()], file)"""


def launcher(*words):
    return "--set", f"python={shlex.join(words)}"


def submit(cluster, *argv, cwd=None, env=None):
    ended = polyenc("submit", *argv, cwd=cwd or cluster.folder, env={**cluster.env, **(env or {})})
    assert re.fullmatch(r"\d+\n", ended.out), ended.out
    return ended.out.strip()


def log_of(cluster, job):
    path = cluster.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=StdOut:")
    path = Path(re.sub("%[%j]", lambda match: "%" if match[0] == "%%" else job, path))
    return path.read_text() if path.exists() else ""


def assert_ends(cluster, job, state, seconds=600):
    assert cluster.end_of(job, seconds) == state, log_of(cluster, job)
    return log_of(cluster, job)


def last_step(run):
    return max((line["step"] for line in read_log(run / "metrics.jsonl")), default=0)


def newest_checkpoint(run):
    return max(RunFolder(run).checkpoints.steps(), default=0)


def frozen_tasks(cluster, job, run, start, ranks):
    """Let that start of a job train a little, and then halt it, so that it waits for the test and uses no CPU."""

    def has_started():
        assert cluster.state(job) not in ("FAILED", "COMPLETED", "CANCELLED"), log_of(cluster, job)
        return f"start {start}," in log_of(cluster, job) and len(tasks := cluster.tasks(job)) == ranks and tasks

    tasks = cluster.wait_until(has_started, pause=0.5)
    step = last_step(run)
    cluster.wait_until(lambda: last_step(run) >= step + 7 or not tasks[0].is_running(), pause=0.03)
    assert tasks[0].is_running(), log_of(cluster, job)
    for task in tasks:
        task.suspend()
    return tasks


def resume(tasks):
    for task in tasks:
        task.resume()


def take_a_seat(cluster):
    return cluster.run(
        "sbatch", "--parsable", "--partition=urgent", "--nodes=2", "--gres=seat:1", "--output=/dev/null", "--wrap=true"
    )


@pytest.fixture(scope="module")
def doomed(cluster, small_shards, tmp_path_factory):
    """Jobs that can never finish."""
    folder = tmp_path_factory.mktemp("doomed")

    def job(name, shell, *flags):
        inner = ("pretrain", "--data", small_shards, "--out", folder / name, *SMALL)
        return submit(cluster, *flags, *launcher("sh", "-c", shell), "--", *inner)

    jobs = {
        "hangs": job("hangs", "trap '' USR1; exec sleep 900", "--time", 1),
        "fails": job("fails", "exit 3", "--sbatch", "hold"),
        "pretends": job("pretends", "exit 0"),
        "refuses": job("refuses", "exit 2"),
        "bad set-up": job("bad-set-up", "echo the task ran", "--setup", "ls /no/such/module"),
    }
    jobs["follows"] = submit(cluster, "--after", jobs["fails"], "--", "doctor")
    cluster.run("scontrol", "release", jobs["fails"])  # Only now, since `submit` refuses to follow a failed job.
    return jobs


# A rank on n2 dies in its third step.
BAD_NODE = """import os, sys
from polyenc.cli import main
from pretrain.engine.zero.engine import Engine
def step(engine, lr, step=Engine.step):
    if os.environ["SLURMD_NODENAME"] == "n2" and engine.step_number == 3:
        os.kill(os.getpid(), 9)
    return step(engine, lr)
Engine.step = step
sys.exit(main(sys.argv[4:]))"""
# As ranks do when n2 is cut off: two blame it, and its own blames n1.
PARTITIONED = """echo "$SLURM_JOB_NODELIST" | grep -q 3 && exit 0
mkdir -p "$POLYENC_SUSPECTS_FOLDER" && cd "$POLYENC_SUSPECTS_FOLDER" && echo n2 | tee 0 >1 && echo n1 >2; exit 1"""


@pytest.fixture(scope="module")
def on_a_bad_node(cluster, small_shards, tmp_path_factory):
    run, partitioned = tmp_path_factory.mktemp("bad-node") / "run", (*launcher("sh", "-c", PARTITIONED), "--", "doctor")
    training = (*launcher(sys.executable, "-c", BAD_NODE), "--", "pretrain", "--data", small_shards, "--out", run)
    return run, {
        "training": submit(cluster, "--partition", "three", "--nodes", 2, *training, *SMALL, "--steps", 4),
        "with an exclusion": submit(cluster, "--partition", "three", "--sbatch", "exclude=n1", *partitioned),
        "no others": submit(cluster, "--nodes", 2, *partitioned),
    }


def run_script(cluster, name, out, variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, **cluster.env, "PATH": path, "POLYENC_SLURM_PROFILE": "", **variables}
    return cluster.run("bash", Path(slurm.__file__).with_name(name), out, env=env, cwd=out.parent, timeout=400)


@pytest.fixture(scope="module")
def paper(cluster, samples, tmp_path_factory):
    out = tmp_path_factory.mktemp("paper") / "the paper, 100%"
    env = {
        "WIKIPEDIA": samples / "wikipedia/extractor/AA/wiki_00",
        "BOOKS": samples / "books/11-0.txt",
        "REDDIT": samples / "reddit/R?_2006-01.*",
        "UBUNTU_TRAIN": samples / "ubuntu-v2/train.csv",
        "UBUNTU_VALID": samples / "ubuntu-v2/valid.csv",
        **dict.fromkeys(("DATA_JOB", "PRETRAIN_JOB", "FINETUNE_JOB"), "--nodes 1"),
        "ARRAY": "2",
        "HEADS": "poly",
        "TOKENIZER_FLAGS": "--vocab-size 1000",
        "SHARD_FLAGS": "--max-tokens 64",
        "PRETRAIN_FLAGS": "--size tiny --steps 4 --global-batch-tokens 512 --set valid_tokens=1000",
        "FINETUNE_FLAGS": "--steps 2 --global-batch-size 8 --max-context-tokens 32 --max-candidate-tokens 16",
    }
    return out, run_script(cluster, "paper.sh", out, env)


@pytest.fixture(scope="module")
def stages(cluster, samples, tmp_path_factory):
    env = {
        "CORPUS": samples / "wikipedia/extractor/AA/wiki_00",
        "BEST": samples / "wikipedia/extractor/AB/wiki_00",
        **dict.fromkeys(("DATA_JOB", "PRETRAIN_JOB"), "--nodes 1"),
        **dict.fromkeys(("SHORT_STEPS", "LONG_STEPS", "DECAY_STEPS"), "3"),
        "ARRAY": "1",
        "SHORT_TOKENS": "64",
        "POSITIONS": "256",
        "ROPE_BASE": "50000",
        "TOKENIZER_FLAGS": "--vocab-size 1000",
        "PRETRAIN_FLAGS": "--size tiny --positions 64 --global-batch-tokens 1024 --log-steps 1 --set valid_tokens=2000",
    }
    out = tmp_path_factory.mktemp("stages") / "the stages, 100%"
    return out, run_script(cluster, "stages.sh", out, env)


def test_the_slow_jobs_are_queued(doomed, on_a_bad_node, paper, stages):
    assert re.fullmatch(r"\d+", paper[1]) and re.fullmatch(r"\d+", stages[1])


def test_a_run_outlives_its_time_limit_a_killed_task_and_preemption(cluster, small_shards, tmp_path):
    run = tmp_path / AWKWARD
    training = ("pretrain", "--data", small_shards, *SMALL, "--steps", STEPS, "--save-steps", 5, "--overwrite")
    flags = ("--nodes", 2, "--time", 60, "--partition", "spare", "--sbatch", "gres=seat:1")
    job = submit(cluster, *flags, "--set", "warning_seconds=1200", "--", *training, "--out", run)

    tasks = frozen_tasks(cluster, job, run, start=1, ranks=2)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    # Another job's ranks meet on the same nodes meanwhile.
    doctor = submit(cluster, "--nodes", 2, "--", "doctor", run)
    report = assert_ends(cluster, doctor, "COMPLETED")
    assert re.search(r"^0 +n1 +cpu +fp32 .*deepspeed.*\n1 +n2 +cpu", report, re.MULTILINE), report
    assert "shared by all ranks" in report
    assert re.search(r"all-reduce .* ms over gloo", report)
    cluster.wait_until(lambda: "The time limit is near" in log_of(cluster, job))
    resume(tasks)
    cluster.wait_until(lambda: cluster.field(job, "Restarts") == "1")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert "reached its time limit, and requeues itself" in log_of(cluster, job)
    assert f"Stopped by SIGUSR1 after step {newest_checkpoint(run)}," in log_of(cluster, job)

    tasks = frozen_tasks(cluster, job, run, start=2, ranks=2)
    tasks[1].kill()
    resume(tasks[:1])

    frozen_tasks(cluster, job, run, start=3, ranks=2)
    assert "failed with exit code 137, and requeues itself" in log_of(cluster, job)
    assert cluster.end_of(take_a_seat(cluster)) == "COMPLETED"
    assert "DUE TO PREEMPTION" in log_of(cluster, job)
    assert log_of(cluster, job).count("with the state saved") == 2

    polyenc(*training, "--out", tmp_path / "unbroken", ranks=2)
    log = assert_ends(cluster, job, "COMPLETED")
    assert cluster.field(job, "Restarts") == "3"
    assert log.count("Continuing from") == 3, log
    ours, unbroken = (load_file(path / "model/model.safetensors") for path in (run, tmp_path / "unbroken"))
    assert ours.keys() == unbroken.keys()
    assert all(torch.equal(ours[name], unbroken[name]) for name in ours)
    assert [line["step"] for line in read_log(run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    assert "#SBATCH --partition=spare" in (run / "slurm" / f"{job}.sbatch").read_text()


def test_the_main_job_goes_from_reddit_to_a_table_on_simulated_gpus(cluster, samples, tmp_path):
    login = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    options = {"cwd": tmp_path, "env": {**login, "DS_ACCELERATOR": "cpu"}}  # As a user of DeepSpeed may set it there.
    gpus = ("--nodes", 2, "--gpus-per-node", 1, "--cpus-per-task", 1, *launcher(*stand_in.python("simulated")))
    run, task, steps = tmp_path / "run", samples / "ubuntu-v2", 24
    sharding = ("shard", samples / "reddit", "--out", "shards", "--vocab-size", 1000, "--max-tokens", 64)
    assert_ends(cluster, submit(cluster, "--", *sharding, **options), "COMPLETED")

    # In a new process, where checking the command imports DeepSpeed, which finds no GPU.
    training = ("pretrain", "reddit", "--data", "shards", "--out", run, *SMALL, "--steps", steps, "--lr", 2e-3)
    keys = ("--set", "warmup_steps=4", "--set", "valid_tokens=500", "--set", "compile=false")
    shell = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"} | cluster.env | login
    job = cluster.run(*polyenc_command(["submit", *gpus, "--", *training, *keys]), env=shell, cwd=tmp_path)
    tuning = ("finetune", "--train", task / "train.csv", "--init", run, "--out", "tuned", "--set", "compile=false")
    small = ("--steps", 2, "--global-batch-size", 8, "--max-context-tokens", 32, "--max-candidate-tokens", 16)
    tuned = submit(cluster, *gpus, "--after", job, "--", *tuning, *small, **options)
    table = submit(cluster, *gpus, "--after", tuned, "--", "evaluate", "tuned", "--data", task / "valid.csv", **options)

    tasks = frozen_tasks(cluster, job, run, start=1, ranks=2)
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    cluster.wait_until(lambda: "The time limit is near" in log_of(cluster, job))
    resume(tasks)
    logs = [assert_ends(cluster, each, "COMPLETED") for each in (job, tuned, table)]
    assert cluster.field(job, "Restarts") == "1" and "Continuing from" in logs[0]
    assert [log.count("2 x cuda, ZeRO-1, bf16") for log in logs[:2]] == [2, 1]
    assert "128 tokens a step are too few to keep a GPU busy" in logs[0]
    # Each start of each rank ends by printing the simulator's counters.
    assert [len(re.findall(r'"flash_attention": [1-9]', log)) for log in logs] == [4, 2, 2], logs
    assert [line["step"] for line in read_log(run / "metrics.jsonl")] == list(range(1, steps + 1))
    first, last = read_log(run / "validation.jsonl")
    assert last["mlm_loss"] < first["mlm_loss"] - 0.2
    assert re.search(r"(?m)^tuned +\d", logs[2]) and "BM25" in logs[2]


def test_preemption_with_a_grace_time_is_no_failure(cluster, tmp_path):
    flags = ("--partition", "spare-with-grace", "--sbatch", "gres=seat:1")
    job = submit(cluster, *flags, *launcher("sh", "-c", "echo asleep; exec sleep 900"), "--", "doctor", cwd=tmp_path)
    cluster.wait_until(lambda: "asleep" in log_of(cluster, job))
    assert cluster.end_of(take_a_seat(cluster)) == "COMPLETED"
    assert "was pre-empted, and requeues itself" in log_of(cluster, job)
    assert cluster.field(job, "Restarts") == "1"
    cluster.run("scancel", job)


def test_each_gpu_gets_a_task_and_whatever_was_typed_stays_text(cluster, conversations, tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    (folder / "site.yaml").write_text(
        "nodes: 2\ngpus_per_node: 2\ncpus_per_task: 1\ntime: 12:00:00\nmem: 100M\nconstraint: fast\npartition: urgent\n"
        "setup:\n  - export FROM_SETUP=$((6 * 7))\nenv:\n  NCCL_DEBUG: INFO\n"
    )
    text = f"{AWKWARD}\\\r\n@command@\n"
    flags = (
        "--profile",
        "site.yaml",
        "--partition",
        "main",
        "--env",
        f"TEXT={text}",
        "--sbatch",
        f"comment={AWKWARD}\\",
    )
    argv = (*flags, *launcher(sys.executable, "-c", REPORT), "--", "doctor", text)
    # As in a shell inside another job, at a site that sets defaults through variables.
    stale = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "7", "SLURM_RESTART_COUNT": "3", "RANK": "5", "MASTER_PORT": "1"}
    job = submit(cluster, *argv, cwd=folder, env={**stale, "SBATCH_PARTITION": "spare"})
    script = polyenc("submit", "--dry-run", *argv, cwd=folder, env=cluster.env).out
    assert script == (folder / "slurm-logs" / f"{job}.sbatch").read_text()
    by_hand = cluster.run("sbatch", "--parsable", input=script, cwd=tmp_path)

    for each in (job, by_hand):
        assert_ends(cluster, each, "COMPLETED")
        reports = [json.loads(path.read_bytes()) for path in folder.glob(f"report-{each}-*")]
        places = {(env["SLURM_PROCID"], env["SLURMD_NODENAME"], env["SLURM_LOCALID"]) for _, env, _ in reports}
        assert places == {("0", "n1", "0"), ("1", "n1", "1"), ("2", "n2", "0"), ("3", "n2", "1")}
        wanted = {"TEXT": text, "FROM_SETUP": "42", "NCCL_DEBUG": "INFO", "OMP_NUM_THREADS": "1"}
        for arguments, env, cwd in reports:
            assert (arguments, cwd) == (["doctor", text], str(folder))
            assert {**wanted, "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "0,1"}.items() <= env.items()
            assert not {"RANK", "MASTER_PORT", "SLURM_RESTART_COUNT"} & env.keys()
        assert [cluster.field(each, name) for name in ("Partition", "TimeLimit")] == ["main", "12:00:00"]
        assert f"Comment={AWKWARD}\\" in cluster.run("scontrol", "show", "job", each)
        assert (folder / "slurm-logs" / f"{each}.sbatch").read_text() == script


@pytest.mark.parametrize("nodes", ["n2", "n[1-2]", "n[2,1]", "n1,n2", "n[1],other-[008-010]"])
def test_ranks_under_a_plain_srun_find_the_first_node(cluster, monkeypatch, nodes):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    assert meeting_point({"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "7"})[0] == "127.0.0.1"


def test_slurms_reasons_are_quoted_and_nothing_is_left(cluster, conversations, tmp_path):
    shard = ("--", "shard", conversations, "--out", tmp_path / "new" / "shards")
    assert "invalid partition specified: nope" in refusal("submit", "--partition", "nope", *shard, env=cluster.env)
    # The first stage is accepted, and the array after it is too large.
    assert "Invalid job array" in refusal("submit", "--array", 5000, "--sbatch", "hold", *shard, env=cluster.env)
    assert cluster.run("squeue", "--noheader", "--name=shard-shards-plan") == ""
    assert not list(tmp_path.iterdir())

    ended = polyenc("submit", "--nodes", 3, "--", "doctor", env=cluster.env, cwd=tmp_path)
    cluster.run("scancel", ended.out.strip())
    assert "cannot start it as things stand (allocation failure: " in ended.err


def test_a_default_memory_that_is_too_small_gets_a_warning(cluster, small_shards, tmp_path):
    def warnings(*flags):
        argv = ("--dry-run", "--gpus-per-node", 2, *flags, "--", "pretrain", "--data", small_shards, "--out", "R")
        return polyenc("submit", *argv, env=cluster.env, cwd=tmp_path).err

    # Eight CPUs of 100 MiB.
    assert "the site's default gives it 838.9 MB" in warnings("--partition", "frugal")
    assert "--mem" not in warnings() + warnings("--partition", "frugal", "--sbatch", "mem-per-gpu=16G")


def test_only_what_an_earlier_job_writes_may_be_missing(cluster, conversations, tmp_path):
    options = {"env": cluster.env, "cwd": tmp_path}
    shard = ("--sbatch", "hold", "--", "shard", conversations, "--out", "held")
    job = submit(cluster, *shard, cwd=tmp_path)
    assert submit(cluster, *shard, cwd=tmp_path) == job
    assert f"Job {job} is in the queue to write held" in refusal("submit", *shard, "--cased", **options)

    pretrain = ("--", "pretrain", "--out", "run", "--data")
    assert f"Add --after {job}" in refusal("submit", *pretrain, "held", **options)
    assert "hedl does not exist" in refusal("submit", "--after", job, *pretrain, "hedl", **options)
    assert "--lr cannot be" in refusal("submit", "--after", job, *pretrain, "held", "--lr", "fast", **options)
    assert "does not exist" in refusal("submit", "--after", 999_999, *pretrain, "other", **options)
    second = submit(cluster, "--after", job, *pretrain, "held", cwd=tmp_path)
    third = submit(
        cluster,
        "--after",
        second,
        "--",
        "pretrain",
        "--data",
        "held",
        "--init",
        "run/model",
        "--out",
        "more",
        cwd=tmp_path,
    )

    foreign = cluster.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    ended = polyenc("submit", "--dry-run", "--after", foreign, *pretrain, "download", **options)
    assert "Unless an --after job writes download" in ended.err

    cluster.run("scancel", job, foreign)
    assert cluster.end_of(third) == "CANCELLED"
    assert f"--after {job} ended as CANCELLED" in refusal("submit", "--after", job, "--", "doctor", **options)


def test_a_sweep_is_queued_whole_or_not_at_all_and_only_once(cluster, small_encoder, task_files, tmp_path):
    options = {"env": cluster.env, "cwd": tmp_path}
    inner = ("--sbatch", "hold", "--", "finetune", "--train", task_files[1], "--init", small_encoder, "--out", "grid")
    assert "--lr cannot be '0'" in refusal("submit", "--sweep", "lr=1e-3,0", *inner, **options)
    assert not list(tmp_path.iterdir())
    jobs = polyenc("submit", "--sweep", "lr=1e-3,2e-3", *inner, **options).out.split()
    assert "in the queue to write" in refusal("submit", "--sweep", "lr=3e-3,2e-3", *inner, "--seed", 1, **options)
    assert sorted(path.name for path in (tmp_path / "grid").iterdir()) == ["lr-1e-3", "lr-2e-3"]
    more = polyenc("submit", "--sweep", "lr=1e-3,2e-3,3e-3", *inner, **options).out.split()
    cluster.run("scancel", *more)
    assert more[:2] == jobs and len(set(more)) == 3


def test_an_array_waits_for_a_requeued_task(cluster, conversations, tmp_path):
    # The last task's own id is the array's, so it is the one that could requeue its siblings.
    shell = (
        'case "$*" in *"scatter --task 1/2"*) test -n "$SLURM_RESTART_COUNT";;'
        ' *"scatter --task 0/2"*) until test -e go; do sleep 0.2; done;; esac'
    )
    argv = ("--array", 2, *launcher("sh", "-c", shell), "--", "shard", conversations, "--out", "mended")
    last = submit(cluster, *argv, cwd=tmp_path)
    scatter = cluster.run("squeue", "--noheader", "--name=shard-mended-scatter", "--format=%F").split()[0]
    cluster.wait_until(lambda: cluster.field(f"{scatter}_1", "Restarts") == "1")
    (tmp_path / "go").touch()
    assert_ends(cluster, last, "COMPLETED")
    assert [cluster.state(f"{scatter}_{task}") for task in (0, 1)] == ["COMPLETED"] * 2
    assert cluster.field(f"{scatter}_0", "Restarts") == "0"


# Each of the first three starts saves one checkpoint, and then gets Slurm's warning of the time limit.
SHORT_OF_TIME = """import os, subprocess, sys, time
from polyenc.cli import main
from shards.build import segments, spill
segments.SEGMENT_BYTES, spill.BUFFER_BYTES, spill.FRAME_BYTES, save = 2000, 0, 0, spill.Spill.checkpoint
def checkpoint(*args):
    save(*args)
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 3:
        task = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
        subprocess.run(["scancel", "--batch", "--signal=USR1", task], check=True)
        time.sleep(120)
spill.Spill.checkpoint = checkpoint
sys.exit(main(sys.argv[4:]))"""


def test_an_array_task_finishes_one_input_over_several_time_limits(cluster, conversations, small_shards, tmp_path):
    flags = ("--vocab-size", 400, "--max-tokens", 48, "--set", "valid_share=0.1")
    argv = ("--array", 2, *launcher(sys.executable, "-c", SHORT_OF_TIME), "--", "shard", conversations, *flags)
    assert_ends(cluster, submit(cluster, *argv, "--out", "shards", cwd=tmp_path), "COMPLETED")
    logs = "".join(path.read_text() for path in (tmp_path / "shards.slurm").glob("*_0.log"))
    assert logs.count("reached its time limit, and requeues itself") == logs.count("Interrupted.") == 3
    assert len(set(re.findall(r"Resuming .* at line (\d+)", logs))) == 3
    assert (tmp_path / "shards/train-000000.tar").read_bytes() == (small_shards / "train-000000.tar").read_bytes()


def test_the_printed_stages_of_an_array_give_the_same_shards(cluster, conversations, small_shards, tmp_path):
    flags = ("--vocab-size", 400, "--max-tokens", 48, "--set", "valid_share=0.1")
    argv = ("submit", "--array", 2, "--dry-run", "--", "shard", conversations, "--out", "shards", *flags)
    job = cluster.run("bash", input=polyenc(*argv, cwd=tmp_path, env=cluster.env).out, cwd=tmp_path)
    assert cluster.end_of(job) == "COMPLETED", [path.read_text() for path in tmp_path.glob("*.log")]
    ours, plain = ({tar.name: tar.read_bytes() for tar in f.glob("*.tar")} for f in (tmp_path / "shards", small_shards))
    assert ours == plain != {}


@pytest.mark.parametrize(
    ("name", "restarts", "message"),
    [
        ("fails", 1, "failed with exit code 3, and has saved nothing since its last setback"),
        ("hangs", 1, "It needs a longer --time"),
        ("pretends", 1, "but the work is not finished"),
        ("refuses", 0, "starting again would not fix the error above"),
        ("bad set-up", 0, "its set-up failed at: ls /no/such/module"),
    ],
)
def test_a_job_that_gets_nowhere_fails_and_says_why(cluster, doomed, name, restarts, message):
    log = assert_ends(cluster, doomed[name], "FAILED")
    assert message in log
    assert "the task ran" not in log
    assert cluster.field(doomed[name], "Restarts") == str(restarts)


def test_a_host_that_is_blamed_twice_is_left_out(cluster, on_a_bad_node):
    run, jobs = on_a_bad_node
    log = assert_ends(cluster, jobs["training"], "COMPLETED")
    assert re.findall(r"start \d, on (\S+)", log) == ["n[1-2]", "n[1-2]", "n[1,3]"], log
    assert re.findall(r"The ranks blame (\w+)", log) == ["n2", "n2"]
    goodput = json.loads(polyenc("inspect", run, "--json").out)["goodput"]
    assert goodput["starts"] == 3 and goodput["shares"]["lost_steps"] > 0
    assert (run / "traces/start-2/rank_0").exists()


def test_a_host_is_left_out_beside_the_users_and_only_where_there_are_others(cluster, on_a_bad_node):
    _, jobs = on_a_bad_node
    assert_ends(cluster, jobs["with an exclusion"], "COMPLETED")
    assert [cluster.field(jobs["with an exclusion"], name) for name in ("ExcNodeList", "Restarts")] == ["n1,n2", "2"]
    assert "n2 has been blamed for two failures, but" in assert_ends(cluster, jobs["no others"], "FAILED")
    assert [cluster.field(jobs["no others"], name) for name in ("ExcNodeList", "Restarts")] == ["(null)", "1"]


def test_the_successor_of_a_failed_job_is_cancelled(cluster, doomed):
    assert cluster.end_of(doomed["follows"]) == "CANCELLED"


def test_the_papers_script_ends_in_a_table(cluster, paper):
    out, job = paper
    assert cluster.end_of(job, 600) == "COMPLETED", {path: path.read_text() for path in out.rglob("*.log")}
    table = (out / "results" / "ubuntu.txt").read_text()
    assert all(row in table for row in ("ubuntu-wikibooks-poly", "ubuntu-reddit-poly", "BM25")), table


def test_the_three_stages_grow_the_context_and_then_decay(cluster, stages):
    out, job = stages
    assert cluster.end_of(job, 900) == "COMPLETED", {path: path.read_text() for path in out.rglob("*.log")}
    runs = [RunFolder(path) for path in sorted((out / "runs").iterdir())]
    models = [(run.model / "config.json").read_text() for run in runs]
    assert [json.loads(text)["max_position_embeddings"] for text in models] == [64, 256, 256]
    assert ["50000" in text for text in models] == [False, True, True]
    assert [run.description()["stage"]["data"] for run in runs] == [["short"], ["long"], ["best"]]
    assert len({run.description()["validated_on"][""] for run in runs}) == 1
    rates = [line["lr"] for line in read_log(runs[2].metrics)]
    assert [rate / rates[0] for rate in rates] == pytest.approx([1] * 6 + [3 / 4, 2 / 4, 1 / 4])


def test_a_run_resumes_without_requeueing_then_on_other_nodes_until_cancelled(cluster, small_shards, tmp_path):
    run = tmp_path / "run"
    training = ("pretrain", "--data", small_shards, "--out", run, *SMALL, "--steps", 100_000)
    job = submit(cluster, "--sbatch", "no-requeue", "--", *training, "--overwrite", cwd=tmp_path)
    tasks = frozen_tasks(cluster, job, run, start=1, ranks=1)
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    resume(tasks)
    log = assert_ends(cluster, job, "FAILED")
    assert cluster.field(job, "ExitCode") == "75:0"
    assert newest_checkpoint(run) == last_step(run) > 0
    again = shlex.split(re.search(r"would not requeue the job .* Resume with: (.*)", log)[1])
    assert again == [
        "cd",
        str(tmp_path),
        "&&",
        "polyenc",
        "submit",
        "--sbatch",
        "no-requeue",
        "--",
        *map(str, training),
    ]

    job = submit(cluster, "--nodes", "1-2", "--", *training)
    frozen_tasks(cluster, job, run, start=1, ranks=2)
    cluster.run("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    try:
        frozen_tasks(cluster, job, run, start=2, ranks=1)
        cluster.run("scancel", job)
        log = assert_ends(cluster, job, "CANCELLED")
    finally:
        cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")
    assert "start 2, on n2" in log
    assert cluster.field(job, "Restarts") == "1"
    assert newest_checkpoint(run) == last_step(run)
    assert [line["step"] for line in read_log(run / "metrics.jsonl")] == list(range(1, last_step(run) + 1))
    assert log.count("Continuing from") == 2
    assert "Slurm stopped the job unfinished" in log.rpartition("start 2,")[2]
