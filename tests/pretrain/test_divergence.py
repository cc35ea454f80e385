"""What counts as divergence, and that the command which a diverged run prints does rescue it."""

import json
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from pretrain.engine.progress.divergence import Diverged, LossWatch
from shards.stream.batches import steps_by_set
from tests.pretrain.runs import logged, steps_saved
from tests.processes import polyenc, started, wait_for_all


def watched(losses, watch=None, chance=None):
    watch = watch or LossWatch()
    for step, loss in enumerate(losses, 1):
        watch.note(step, float(loss), 1e-3, 100, chance)
        if chance:
            watch.note_stall(step, float(loss), 100, chance)
    watch.note_end(len(losses), 100)


def falling(steps, start, end):
    return end + (start - end) * np.exp(-5 * np.arange(steps) / steps)


def in_turn(steps, start, end):
    """MLM, and next prediction."""
    return np.where(np.arange(steps) % 2, 0.6, falling(steps, start, end))


def with_rise(losses, first, last, height):
    return np.concatenate([losses[:first], losses[first:last] + height, losses[last:]])


def test_healthy_runs_short_bumps_and_noisy_small_batches_raise_no_alarm():
    watched(in_turn(3000, 10, 2))
    watched(with_rise(in_turn(3000, 10, 2), 2000, 2080, 300))
    watched(with_rise(falling(300, 10, 4.5), 299, 300, 300))
    rng = np.random.default_rng(0)
    for steps in [3, 5, 10, 20, 60, 200] * 10 + [3000]:
        for batch in (2, 8):
            # Most examples have a loss near 0, and a few have a large one.
            watched(rng.gamma(0.4 * batch, falling(steps, 2, 0.5) / (0.4 * batch)))


@pytest.mark.parametrize(
    "losses",
    [
        with_rise(falling(700, 10, 4.5), 500, 700, 298),
        with_rise(falling(502, 10, 4.5), 500, 502, 298),
        with_rise(falling(520, 10, 4.5), 500, 520, 10),
        np.concatenate([in_turn(500, 10, 2), in_turn(200, 7, 7)]),  # It has forgotten all but the words' frequencies.
        np.concatenate([falling(500, 10, 2), [math.nan]]),
    ],
)
def test_a_lasting_spike_is_noticed_with_the_last_step_before_it(losses):
    watch = LossWatch()
    with pytest.raises(Diverged):
        watched(losses, watch)
    assert 495 <= watch.healthy_step <= 500 and watch.last_step < 610


def test_a_slow_rise_does_not_become_the_usual_level():
    watch = LossWatch()
    with pytest.raises(Diverged, match="rose from 2"):
        watched(np.concatenate([falling(1000, 10, 2), np.linspace(2, 7, 5000)]), watch)
    assert watch.healthy_step < 1600


def test_a_collapse_to_chance_is_noticed_though_it_is_too_small_for_a_spike():
    losses, watch = np.concatenate([falling(900, 9, 5.3), np.full(150, 6.5)]), LossWatch()
    watched(losses)
    with pytest.raises(Diverged, match="rose from 5"):
        watched(losses, watch, chance=6.5)
    assert 895 <= watch.healthy_step <= 900


def test_a_stall_at_chance_is_noticed_and_slow_learning_is_not():
    noise = np.random.default_rng(0).normal(0, 0.2, 2000)
    for losses in (falling(2000, 9, 6.2), np.linspace(10, 6, 2000), falling(2000, 9, 3)):
        watched(losses + noise, chance=6.5)
    watch = LossWatch()
    with pytest.raises(Diverged, match="stalled at 6"):
        watched(np.concatenate([falling(50, 9, 6.5), np.full(1950, 6.5)]) + noise, watch, chance=6.5)
    assert watch.healthy_step == 0 and watch.last_step <= 400


def turns(steps, weights):
    """The set that each step reads."""
    return np.diff([steps_by_set(step, weights) for step in range(steps + 1)], axis=0).argmax(1)


@pytest.mark.parametrize("weights", [[1, 1], [3, 1], [1, 3]])
def test_a_stall_is_noticed_where_sets_with_unlike_chances_take_turns(weights):
    watch, chances = LossWatch(), 6 + np.log([64, 20])[turns(400, weights)]
    with pytest.raises(Diverged, match="stalled"):
        for step, chance in enumerate(chances, 1):
            watch.note(step, chance, 1e-3, 100, chance)
            watch.note_stall(step, chance, 100, chance)


def test_a_run_may_end_among_the_turns_of_its_harder_sets_but_not_in_a_spike():
    levels = np.array([7, 3, 7])[turns(2000, [1201, 7600, 1199])]
    losses, watch = levels + (13 - levels) * np.exp(-np.arange(2000) / 50), LossWatch()
    for step, loss in enumerate(losses, 1):
        watch.note(step, loss, 1e-3, 100, 14.0)
        if step > 1000:
            watch.note_end(step, 100)
    with pytest.raises(Diverged, match="by the run's end"):
        watched(with_rise(losses, 1980, 2000, 6))


def rescue_in(err):
    (command,) = re.findall(r"(?m)^  polyenc (.*)$", err)
    words = shlex.split(command)
    return words, dict(zip(words[1::2], words[2::2], strict=True))


def test_a_spike_keeps_a_good_checkpoint_and_its_rescue_finishes(tmp_path, command):
    good, bad = tmp_path / "good", tmp_path / "a bad run"
    polyenc(*command(good, 6, global_batch_tokens=100))
    words = ["pretrain", "--from", good, "--out", bad, "--lr", 30, "--steps", 40, "--save-steps", 2]
    words += ["--keep-checkpoints", 1, "--set", "spike_steps=8"]
    err = polyenc(*words, expect=1).err
    assert "has diverged" in err and "Finished" not in err and not (bad / "model").exists()
    oldest, newest = steps_saved(bad)
    assert oldest == 6 and max(logged(bad)) > 100
    # Slurm gives up on a job that fails twice with nothing saved in between.
    assert rescue_in(polyenc(*words, expect=1).err) == rescue_in(err) and steps_saved(bad) == [oldest, newest]
    assert json.loads(polyenc("inspect", bad, "--json").out)["state"] == "diverged"
    assert "step-6 to" in polyenc("export", bad, "--out", tmp_path / "exported").err
    rescue, flags = rescue_in(err)
    assert "Finished at step 40" in polyenc(*rescue).err
    assert max(logged(Path(flags["--out"]))) <= 1.1 * max(logged(good))


@pytest.mark.slow
def test_a_run_that_never_leaves_chance_is_ended(tmp_path, command):
    keys = {"lr": 0.2, "schedule": "constant", "weight_decay": 0, "log_steps": 50, "micro_batch_tokens": 1000}
    err = polyenc(*command(tmp_path, 1000, **keys), expect=1).err
    assert "guessing by chance" in err and rescue_in(err)[1]["--from-step"] == "0"


@pytest.mark.slow
def test_a_run_that_ends_in_a_spike_is_no_success_unless_the_user_says_so(tmp_path, command):
    words = command(tmp_path / "run", 4, lr=30, warmup_steps=0)
    assert "has not come back by the run's end" in polyenc(*words, expect=1).err
    assert "Finished" in polyenc(*words, "--set", "spike_steps=null").err


@pytest.mark.slow
def test_a_run_whose_first_update_ruins_it_is_rescued_from_step_0(tmp_path, command):
    rescue, flags = rescue_in(polyenc(*command(tmp_path / "run", 5, lr=1e30, save_steps=1), expect=1).err)
    assert flags["--from-step"] == "0" and "Finished at step 5" in polyenc(*rescue).err


def _with_a_poisoned_batch(*argv):
    """The loss is NaN for the batch that an unbranched run has in step 7, at whichever step it comes."""
    from polyenc.cli import main
    from pretrain.engine.zero.engine import Engine
    from shards.stream.batches import PairStream

    between, backward, starts = PairStream._between, Engine.backward, []

    def noted(stream, spans, *others):
        starts.append(spans[0][0])
        return between(stream, spans, *others)

    PairStream._between = noted
    Engine.backward = lambda engine, loss, last: backward(engine, loss * (math.nan if starts[-1] == 1800 else 1), last)
    return main([str(word) for word in argv])


@pytest.mark.slow
def test_a_nan_that_recurs_at_one_step_is_passed_over(tmp_path, command):
    def poisoned(words):
        with started(_with_a_poisoned_batch, *words, ranks=2) as children:
            first, second = wait_for_all(children)
        assert first.value == second.value and not second.err, first.err + second.err
        return first.value, first.err

    words = command(tmp_path / "run", 12, save_steps=2, keep_checkpoints=1, log_steps=4, objectives="alternate")
    code, err = poisoned(words)
    assert code == 1 and "not finite by step 7" in err
    rescue, flags = rescue_in(err)
    assert int(flags["--from-step"]) in steps_saved(tmp_path / "run") and flags["--from-step"] == "6"
    assert poisoned(rescue)[0] == 0 and steps_saved(tmp_path / "run-rescue") == [12]
