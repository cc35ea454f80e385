"""The DeepSpeed configuration of a run: a preset or the user's JSON, checked against the recipe."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ds_configs import PRESETS
from polyenc_core.errors import UserError, suggestion
from polyenc_core.storage import Json
from pretrain.engine.config import Precision, TrainingConfig
from shards.text.files.opening import read_lines

DEFAULT_STAGE = 1
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_BUCKET_KEYS = ("overlap_comm", "contiguous_gradients", "reduce_bucket_size")
_PASSED_ON = (
    "zero_optimization", "fp16", "bf16", "communication_data_type", "steps_per_print",
    "wall_clock_breakdown", "memory_breakdown", "comms_logger", "flops_profiler", "dump_state",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
)  # fmt: skip
# Any other value changes the gradient, its precision or where the state lives, in ways that no test here covers.
_FIXED: dict[str, Json] = {
    "zero_optimization": {
        "zero_quantized_weights": False, "zero_quantized_nontrainable_weights": False,
        "zero_quantized_gradients": False, "zero_hpz_partition_size": 1, "zenflow": None, "reflow": None,
        "offload_param": None, "cpu_offload": False, "cpu_offload_param": False, "compute_grad_norm": True,
        "elastic_checkpoint": False, "legacy_stage1": False,
    },
    "bf16": {"bf16_master_weights_and_grads": False, "bf16_optimizer_states": False, "check_grad_overflow": True},
    "fp16": {"fp16_master_weights_and_grads": False, "auto_cast": False},
}  # fmt: skip


@dataclass(frozen=True)
class ZeroConfig:
    deepspeed_config: Json
    precision: Precision
    notes: list[str] = field(default_factory=list)

    @property
    def stage(self) -> int:
        return int(self.deepspeed_config["zero_optimization"]["stage"])

    @property
    def offloads(self) -> bool:
        return bool(
            self.deepspeed_config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
        )

    @property
    def needs_one_gradient_order(self) -> bool:
        """Whether gradients are exchanged in the order in which the backward pass yields them."""
        overlaps = bool(self.deepspeed_config["zero_optimization"].get("overlap_comm"))
        return self.stage >= 2 or (self.stage == 1 and overlaps and not self.has_flat_gradients)

    @property
    def has_flat_gradients(self) -> bool:
        """Whether DeepSpeed uses its `BF16_Optimizer`, which exchanges all gradients at once and has no buckets."""
        return self.stage == 1 and self.precision == "bf16" and not self.offloads

    def __str__(self) -> str:
        return f"ZeRO-{self.stage}{' with offload' if self.offloads else ''}, {self.precision}"


def _without_auto(value: Any) -> Any:
    """transformers' examples write "auto" for what the trainer should fill in."""
    return (
        {key: _without_auto(item) for key, item in value.items() if item != "auto"}
        if isinstance(value, dict)
        else value
    )


def _read(name: str) -> Json:
    if name not in PRESETS and not Path(name).is_file():
        raise UserError(f"--ds-config {name} is neither a preset nor a file. {suggestion(name, PRESETS)}")
    try:
        content = _without_auto(json.loads("".join(line for _, line in read_lines(PRESETS.get(name, Path(name))))))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Fix it.") from None
    sections = ("zero_optimization", "fp16", "bf16", "optimizer")
    if not isinstance(content, dict) or not all(isinstance(content.get(key, {}), dict) for key in sections):
        raise UserError(f"{name} must be a JSON object, as must its sections {', '.join(sections)}.")
    return content


class _Checker:
    def __init__(self, name: str, config: TrainingConfig) -> None:
        self._name, self._config = name, config

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise UserError(f"{self._name}: {key} {reason}.")

    def agree(self, key: str, value: object, setting: str) -> None:
        ours = getattr(self._config, setting)
        if value != ours and not (isinstance(value, float) and isinstance(ours, float) and math.isclose(value, ours)):
            self.refuse(
                key, f"is {value}, but {self._config.spelling(setting)} is {ours}. Remove it, or make the two agree"
            )

    def optimizer(self, section: Json) -> None:
        if "type" in section:
            kind = str(section["type"]).lower()
            self.agree("optimizer.type", "adam" if kind == "adamw" else kind, "optimizer")
        if not isinstance(section.get("params", {}), dict):
            self.refuse("optimizer.params", "must be a JSON object")
        for key, value in section.get("params", {}).items():
            if key == "betas" and isinstance(value, list):
                for name, beta in zip(("beta1", "beta2"), value, strict=False):
                    self.agree("optimizer.params.betas", beta, name)
            elif setting := {"lr": "lr", "eps": "epsilon", "weight_decay": "weight_decay"}.get(key):
                self.agree(f"optimizer.params.{key}", value, setting)
            elif key != "torch_adam" and (key, value) != ("adam_w_mode", True):
                self.refuse(
                    f"optimizer.params.{key}", "has no counterpart in the recipe, which builds the optimizer. Remove it"
                )

    def passed_on(self, content: Json) -> Json:
        for key, value in content.items():
            if key == "optimizer":
                self.optimizer(value)
            elif key == "gradient_clipping":
                self.agree(key, value, "clip_norm")
            elif key == "scheduler":
                self.refuse(key, "contradicts the recipe's schedule and warmup_steps. Remove it, and set those")
            elif key in _BATCH_KEYS and value != 1:
                self.refuse(key, "contradicts the recipe's global batch, from which accumulation follows. Remove it")
            elif key not in (*_PASSED_ON, *_BATCH_KEYS):
                self.refuse(key, f"is not supported. Remove it. {suggestion(key, _PASSED_ON).rstrip('.')}")
        for section, fixed in _FIXED.items():
            for key, value in content.get(section, {}).items():
                is_off = value is None or (isinstance(value, dict) and value.get("device") == "none")
                if key in fixed and value != fixed[key] and not is_off:
                    self.refuse(f"{section}.{key}", "is not supported, since it is untested here. Remove it")
        section = content.get("zero_optimization", {})
        offload = section.get("offload_optimizer", {})
        if (
            not isinstance(offload, dict)
            or offload.get("device", "none") not in ("none", "cpu")
            or offload.get("ratio", 1) != 1
            or offload.get("super_offload")
        ):
            self.refuse("zero_optimization.offload_optimizer", 'supports only {"device": "cpu"}')
        if section.get("stage", 0) not in (0, 1, 2, 3):
            self.refuse("zero_optimization.stage", "must be 0, 1, 2 or 3")
        if "stage" in section and self._config.zero_stage is not None:
            self.agree("zero_optimization.stage", section["stage"], "zero_stage")
        return {key: value for key, value in content.items() if key in _PASSED_ON}

    def precision(self, content: Json, fastest: Precision) -> Precision:
        halves: tuple[Precision, ...] = ("bf16", "fp16")
        switches = {name: content[name]["enabled"] for name in halves if "enabled" in content.get(name, {})}
        if all(switches.get(name) for name in halves):
            self.refuse("bf16.enabled", "and fp16.enabled are both true. Choose one")
        chosen = self._config.precision
        if chosen == "auto":
            return next((name for name, on in switches.items() if on), "fp32" if fastest in switches else fastest)
        for name, on in switches.items():
            if on != (name == chosen):
                self.refuse(
                    f"{name}.enabled", f"is {str(on).lower()}, but --precision is {chosen}. Remove one of the two"
                )
        return chosen


def _stage(config: TrainingConfig, fastest: Precision, alone: bool) -> int:
    if config.zero_stage is not None:
        return config.zero_stage
    precision = fastest if config.precision == "auto" else config.precision
    # One rank has nobody to share with, and in fp32 ZeRO's master weights would only be a second copy.
    return 0 if alone and precision == "fp32" and not config.ds_config else DEFAULT_STAGE


def zero_config(
    config: TrainingConfig, fastest: Precision = "fp32", on_gpu: bool = False, alone: bool = False
) -> ZeroConfig:
    """`fastest` is what `auto` means on this hardware, and `alone` says that there is only one rank."""
    stage = _stage(config, fastest, alone)
    name = config.ds_config or f"zero{stage}"
    checker, notes = _Checker(name, config), []
    content = checker.passed_on(_read(name))
    precision = checker.precision(content, fastest)
    section = {"stage": stage, **content.get("zero_optimization", {})}
    if section["stage"] == 0 and precision != "fp32":
        # At stage 0 DeepSpeed takes a hidden optimizer step at start-up, and in fp16 never scales the loss.
        section = _read("zero1")["zero_optimization"]
        notes.append(f"DeepSpeed's stage 0 is unsound in {precision}, so stage 1 is used. The mathematics is the same.")
    if section["stage"] == 3 and config.compile is True:
        raise UserError("compile does not work with ZeRO stage 3, which swaps weights inside the layers. Use stage 2.")
    if not on_gpu and section["stage"]:
        section["overlap_comm"] = False  # There is no second stream to overlap on.
        if "offload_optimizer" in section:
            section["offload_optimizer"] = {**section["offload_optimizer"], "pin_memory": False}
    zero = ZeroConfig(
        {
            # bf16 has too few digits to add up many micro-batches, or many ranks.
            **({"data_types": {"grad_accum_dtype": "fp32"}} if precision == "bf16" else {}),
            **({"communication_data_type": "fp32"} if precision == "bf16" and config.reduce_in_fp32 else {}),
            **content,
            "zero_optimization": section,
            "bf16": {**content.get("bf16", {}), "enabled": precision == "bf16"},
            "fp16": {**content.get("fp16", {}), "enabled": precision == "fp16"},
            "gradient_clipping": config.clip_norm,
            # The loop decides where a step ends, since its number of micro-batches varies.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            # This timer would make the host wait for the device twice a pass.
            "timers": {"throughput": {"enabled": False}},
            # torch's fused optimizers need no compiler.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        },
        precision,
        notes,
    )
    ignored = [key for key in _BUCKET_KEYS if content.get("zero_optimization", {}).get(key)]
    if zero.has_flat_gradients and name not in PRESETS and ignored:
        notes.append(f"{name}: DeepSpeed ignores {', '.join(ignored)} at stage 1 in bf16. Stage 2 uses them.")
    if zero.offloads and zero.stage == 0:
        checker.refuse("zero_optimization.offload_optimizer", "needs stage 1 or higher")
    return zero
