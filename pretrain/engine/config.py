"""The keys that pre-training and fine-tuning share."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from polyenc_core.fingerprints import fingerprint
from polyenc_core.settings import Rule, Settings, one_of, setting
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.schedules import SCHEDULES
from pretrain.engine.trackers import TRACKERS

Precision = Literal["bf16", "fp16", "fp32"]
# Of both kinds of training.
ENGINE_RULES: dict[str, Rule[Any, Any]] = {"reduce_in_fp32": Rule("true", lambda *_: True)}


class _Optimization(Settings):
    heading = "length and optimizer"

    steps: int | None = setting(None, "Train for this many steps.", flag="N", ge=1, runtime=True)
    epochs: float | None = setting(None, "Train for this many passes over the data.", flag="N", gt=0, runtime=True)
    max_hours: float | None = setting(
        None, "Finish after this much training, counted across restarts.", flag="H", gt=0, runtime=True
    )
    lr: float = setting(2e-4, "The peak learning rate.", flag="X", gt=0)
    dropout: float = setting(0.1, "The dropout probability.", flag="P", ge=0, lt=1)
    seed: int = setting(0, "Decides the starting weights, the data's order and every draw.", flag="N", ge=0, lt=2**63)
    attention_dropout: float | None = setting(
        None, "The dropout probability in attention, if it differs from dropout.", ge=0, lt=1
    )
    optimizer: str = one_of(
        OPTIMIZERS, "adam", "The optimizer. adam is AdamW, which muon uses outside the layers' matrices."
    )
    beta1: float = setting(0.9, "The decay of Adam's or Adamax's first moment. Muon's is 0.95.", ge=0, lt=1)
    beta2: float = setting(0.98, "The decay of the optimizer's second moment.", ge=0, lt=1)
    epsilon: float = setting(1e-8, "Added to the optimizer's denominator.", gt=0)
    weight_decay: float = setting(0.0, "Applies to matrices, not to biases or layer norms.", ge=0)
    clip_norm: float = setting(5.0, "The largest gradient norm; 0 turns clipping off.", ge=0)
    warmup_steps: int = setting(4000, "The learning rate rises linearly for this many steps.", ge=0)
    schedule: str = one_of(SCHEDULES, "inverse_sqrt", "How the learning rate changes after the warm-up.")
    decay_share: float = setting(
        0.3, "wsd lowers the learning rate to zero over this last part of the run.", gt=0, le=1
    )
    plateau_factor: float = setting(
        0.4, "plateau multiplies the learning rate by this when validation loss stalls.", gt=0, le=1
    )
    reduce_in_fp32: bool = setting(False, "In bf16, sum the ranks' gradients in fp32, which sends twice the bytes.")
    skip_steps: int = setting(0, "Pass over this many steps' batches at the run's start.", flag="N", ge=0)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs:
            raise ValueError("--steps and --epochs both set the length. Give one of them")
        return self

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """A stored run's keys, with any that a later release added and that follow from the others."""
        return stored

    @classmethod
    def dropped_from_recipe(cls, run: dict[str, Any]) -> set[str]:
        """The keys that a stored run got from a recipe which no longer has them. They keep their stored values."""
        return set()

    @classmethod
    def inheritable(cls, parent: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """What a branch with the `given` keys takes of its parent's."""
        return parent

    def held_out_keys(self, is_given: bool) -> list[object]:
        """The values that decide what validation measures, with --valid or without."""
        return []

    def held_out_fingerprint(self, inputs: dict[str, str]) -> str:
        is_given = any(name.startswith("--valid") for name in inputs)
        others = ("--init", "--data", "--train") if is_given else ("--init",)
        read = {name: value for name, value in inputs.items() if not name.startswith(others)}
        return fingerprint([read, self.held_out_keys(is_given)])

    @property
    def dropouts(self) -> tuple[float, float]:
        """Of hidden states, and of attention."""
        return self.dropout, self.dropout if self.attention_dropout is None else self.attention_dropout


class _Hardware(Settings):
    heading = "hardware and speed"

    nproc: int | None = setting(
        None, "Ranks to start on this machine.", auto="one for each GPU, or one", flag="N", ge=1, runtime=True
    )
    zero_stage: int | None = setting(
        None, "The ZeRO stage.", auto="1, or 0 for one rank in fp32", flag="0..3", ge=0, le=3, runtime=True
    )
    ds_config: str | None = setting(
        None, "A DeepSpeed JSON file, or a preset such as zero2-offload.", flag="FILE", runtime=True
    )
    precision: Precision | Literal["auto"] = setting(
        "auto", "bf16, fp16 or fp32.", auto="the fastest on the device", flag="NAME", runtime=True
    )
    loader_workers: int = setting(
        1, "Processes that load data for each rank; 0 loads in the rank.", flag="N", ge=0, runtime=True
    )
    micro_batch_tokens: int | None = setting(
        None, "Tokens in one forward pass.", auto="fitted to memory", ge=1, runtime=True
    )
    activation_checkpointing: bool = setting(False, "Recompute activations, to save memory.", runtime=True)
    compile: bool | Literal["auto"] = setting(
        "auto", "Compile the layers: true or false.", auto="true on a GPU below ZeRO stage 3", runtime=True
    )
    cpu_kernels: bool = setting(True, "On a CPU, use quicker attention, dropout and linear layers.", runtime=True)
    timeout_minutes: float | None = setting(
        None,
        "End the job if a rank waits this long for another. No hang ends it sooner.",
        auto="3 to 30, by the measured steps, saves and validations",
        gt=0,
        runtime=True,
    )


class _Records(Settings):
    heading = "checkpoints and logs"

    save_steps: int | None = setting(None, "Save a checkpoint every N steps.", flag="N", ge=1, runtime=True)
    save_minutes: float = setting(30, "Save a checkpoint at least this often.", flag="N", gt=0, runtime=True)
    keep_checkpoints: int = setting(3, "How many of the newest checkpoints to keep.", flag="N", ge=1, runtime=True)
    keep_every: int | None = setting(
        None, "Also save a checkpoint every N steps that is never removed.", flag="N", ge=1, runtime=True
    )
    spike_steps: int | None = setting(
        100, "End the run as diverged once its loss has been high for N steps; null for never.", ge=1, runtime=True
    )
    log_steps: int = setting(10, "Write metrics every N steps.", flag="N", ge=1, runtime=True)
    report_to: list[str] = setting(
        [], f"Also log the curves to {' or '.join(TRACKERS)}. May be repeated.", flag="NAME", runtime=True
    )
    profile_steps: int | None = setting(
        None, "Write a torch.profiler trace of N steps to RUN/traces.", flag="N", ge=1, runtime=True
    )

    @field_validator("report_to")
    @classmethod
    def _trackers_exist(cls, names: list[str]) -> list[str]:
        if not set(names) <= TRACKERS.keys():
            raise ValueError(f"Choose from {', '.join(TRACKERS)}; TensorBoard is always written")
        return names


class TrainingConfig(_Records, _Hardware, _Optimization):
    """Its keys come in the reverse order of its bases."""
