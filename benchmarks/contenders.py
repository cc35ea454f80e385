"""Training loops in processes of their own, which take turns, so that a machine's moods hit them alike."""

import ctypes
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.matrix_library import give_peers_our_matrix_library
from polyenc_core import console
from polyenc_core.processes import die_with_parent

# Set for a contender that is to hand back its free memory between turns, so that large ones fit side by side.
FREES_MEMORY = "POLYENC_BENCHMARK_FREES_MEMORY"


def one_device():
    """The environment in which a contender sees only the first GPU."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


@dataclass
class Turn:
    seconds: float = 0.0
    tokens: int = 0
    flops: float = 0.0
    waited: float = 0.0
    # In collectives, waiting for other ranks included. On a GPU they do not block, and this says nothing.
    exchanging: float = 0.0
    peak_bytes: int = 0
    # Each operator's own seconds, if the turn was profiled.
    operators: dict = field(default_factory=dict)


class Gate:
    """A loop calls `between_steps`, which holds it until its next turn."""

    def __init__(self, pipe):
        self.pipe, self.turn = pipe, Turn()
        self._steps_left, self._started, self._profile = 0, time.perf_counter(), None

    def _end_turn(self):
        import torch

        if on_gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
            self.turn.peak_bytes = torch.cuda.max_memory_allocated()
        else:
            self.turn.peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        self.turn.tokens = int(self.turn.tokens)
        self.turn.seconds = time.perf_counter() - self._started
        if self._profile:
            self._profile.stop()
            self.turn.operators = {
                event.key: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
                for event in self._profile.key_averages()
                if event.device_type == torch.autograd.DeviceType.CPU  # A GPU's kernels count under their operators.
            }
        if os.environ.get(FREES_MEMORY):
            ctypes.CDLL(None).malloc_trim(0)
        self.pipe.send(self.turn)

    def between_steps(self):
        import torch

        if not self._steps_left:
            self._end_turn()
            self._steps_left, profiled = self.pipe.recv()
            self._profile = torch.profiler.profile() if profiled else None
            if self._profile:
                self._profile.start()
            self.turn, self._started = Turn(), time.perf_counter()
            if not self._steps_left:
                signal.raise_signal(signal.SIGTERM)
        self._steps_left -= 1


def polyenc_loop(gate, words, warm_up_pairs=None):
    """The real command. A turn of no steps makes it save, and report how long that took."""
    import numpy as np
    import torch.distributed as dist

    from polyenc.cli import main
    from pretrain.engine.saving import state
    from pretrain.engine.watching.monitor import Monitor
    from pretrain.task import PretrainTask

    record, waiting, save, load = Monitor.record, Monitor.waiting_for_data, state.save, PretrainTask.load

    def counted(monitor, work, *outcome):
        gate.turn.tokens += work.tokens
        gate.turn.flops += work.flops
        record(monitor, work, *outcome)

    @contextmanager
    def gated(monitor):
        gate.between_steps()
        started = time.perf_counter()
        with waiting(monitor):
            yield
        gate.turn.waited += time.perf_counter() - started

    def timed(*arguments):
        started = time.perf_counter()
        save(*arguments)
        gate.pipe.send(Turn(time.perf_counter() - started))

    def short_at_first(task, step):
        rank_batch = load(task, step)
        return rank_batch if step else rank_batch.select(np.arange(len(rank_batch.lengths))[:warm_up_pairs])

    def exchange(collective, *arguments, **options):
        started = time.perf_counter()
        result = collective(*arguments, **options)
        gate.turn.exchanging += time.perf_counter() - started
        return result

    Monitor.record, Monitor.waiting_for_data, state.save, PretrainTask.load = counted, gated, timed, short_at_first
    for name in ("all_reduce", "all_gather_into_tensor"):
        setattr(dist, name, partial(exchange, getattr(dist, name)))
    main([str(word) for word in words])


def trainer_loop(gate, model_config, batches, precision, compiles):
    """transformers' `Trainer` with its own defaults: SDPA attention and fused AdamW. Its collator pads and masks."""
    import torch
    import transformers as hf

    from pretrain.starting_model import starting_model

    class Pause(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            gate.between_steps()

        def on_step_end(self, _, state, *__, **___):
            gate.turn.tokens += sum(len(pair["input_ids"]) for pair in batches[state.global_step - 1])
            gate.between_steps()

    give_peers_our_matrix_library()
    on_gpu = torch.cuda.is_available()
    arguments = hf.TrainingArguments(
        output_dir=Path(model_config).parent / "trainer",
        per_device_train_batch_size=len(batches[0]),
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=2e-4,
        warmup_steps=4000,
        adam_beta2=0.98,
        max_grad_norm=5.0,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        tf32=precision == "bf16" or None,
        torch_compile=compiles,
        dataloader_num_workers=4 if on_gpu else 1,
        dataloader_pin_memory=on_gpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = hf.DataCollatorForLanguageModeling(
        hf.AutoTokenizer.from_pretrained(model_config), pad_to_multiple_of=8 if on_gpu else None
    )
    model = starting_model(Path(model_config))  # Hugging Face's own class, untouched.
    pairs = [pair for batch in batches for pair in batch]
    hf.Trainer(model, arguments, collator, pairs, callbacks=[Pause()]).train()


def _in_child(loop, pipe, env, log, parent, arguments):
    os.environ.update(env)
    os.setpgrp()
    die_with_parent(parent)
    multiprocessing.set_start_method("fork", force=True)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    import torch

    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    loop(Gate(pipe), *arguments)


class Contender:
    def __init__(self, pipes, log):
        self._pipes, self._log, self._is_ready = pipes, log, False

    def wait_until_ready(self):
        if not self._is_ready:
            self.receive()
            self._is_ready = True

    def receive(self):
        """A message from each rank."""
        try:
            return [pipe.recv() for pipe in self._pipes]
        except EOFError:
            sys.exit(f"A contender failed:\n{self._log.read_text()}")

    def take_turn(self, steps, profiled=False):
        for pipe in self._pipes:
            pipe.send((steps, profiled))
        seconds, tokens, flops, waited, exchanging, peaks, operators = zip(*map(astuple, self.receive()), strict=True)
        return Turn(max(seconds), sum(tokens), sum(flops), max(waited), fmean(exchanging), max(peaks), operators[0])


@contextmanager
def contender(loop, *arguments, threads, ranks=1, env=None):
    context, pipes = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        shared = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", "POLYENC_QUIET": "1", **(env or {})}
        meeting = {"WORLD_SIZE": str(ranks), "POLYENC_RENDEZVOUS": str(folder / "rendezvous")}
        for rank in map(str, range(ranks)):
            own = {**shared, **({"RANK": rank, "LOCAL_RANK": rank, **meeting} if ranks > 1 else {})}
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_in_child, args=(loop, theirs, own, folder / "log", os.getpid(), arguments)
            )
            process.start()
            theirs.close()
            stack.callback(_end, process)
            pipes.append(ours)
        yield Contender(pipes, folder / "log")


def _end(process):
    try:
        os.killpg(process.pid, signal.SIGKILL)  # Its group holds its loaders.
    except ProcessLookupError:
        process.kill()
    process.join()


def race(contenders, rounds, steps, between_turns=lambda: None):
    """Each contender's turns, after one for warming up."""
    turns = {name: [] for name in contenders}
    for each in contenders.values():
        each.wait_until_ready()
    for number in range(rounds + 1):
        for name, each in contenders.items():
            turns[name].append(turn := each.take_turn(steps))
            console.log(
                f"{f'round {number}' if number else 'warm-up'}: {name}, {turn.tokens / turn.seconds:,.0f} tokens/s"
            )
            between_turns()
    return {name: own[1:] for name, own in turns.items()}


def per_second(turns, what="tokens"):
    return sum(getattr(turn, what) for turn in turns) / sum(turn.seconds for turn in turns)
