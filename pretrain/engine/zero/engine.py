"""A model under DeepSpeed, with the same behaviour at every ZeRO stage."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import pydantic
import torch
from torch import Tensor, nn

from polyenc_core.errors import UserError
from polyenc_core.fingerprints import fingerprint
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import Precision, TrainingConfig
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.progress.divergence import Diverged
from pretrain.engine.zero import internals
from pretrain.engine.zero.config import ZeroConfig, zero_config
from pretrain.engine.zero.gradient_order import GradientOrder
from pretrain.engine.zero.optimizer import build_optimizer, checked_example_state
from pretrain.model.layers import PackedLayer
from pretrain.timing import Stopwatch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NORMS = ("weight_norm", "update_norm")


def zero_config_on(device: torch.device, config: TrainingConfig, alone: bool = False) -> ZeroConfig:
    """The layout for this hardware, or the reason that there is none."""
    fastest: Precision = "fp32"  # Most CPUs emulate half precision, many times slower.
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        fastest = "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    zero = zero_config(config, fastest, on_gpu=device.type == "cuda", alone=alone)
    if zero.precision == "fp16" and not internals.supports_fp16():
        raise UserError("DeepSpeed does not run fp16 on this device. Use --precision auto.")
    if zero.precision == "bf16" and device.type == "cuda" and fastest != "bf16":
        raise UserError("This GPU has no bf16. Use --precision fp16 or auto.")
    check_with_deepspeed(zero, config)
    return zero


def check_with_deepspeed(zero: ZeroConfig, config: TrainingConfig) -> None:
    try:
        internals.check_zero_section(zero.deepspeed_config["zero_optimization"])
    except pydantic.ValidationError as error:
        key, reason = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise UserError(
            f"{config.ds_config}: DeepSpeed rejects zero_optimization.{key} ({reason}). Fix or remove it."
        ) from None


def _gradient_or_zeros(parameter: nn.Parameter) -> Tensor:
    """An unused parameter is given zeros, as by ZeRO. Without a gradient it would miss its decay and its moments."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class _Replica:
    """A whole copy of a ZeRO-3 model in host memory. The device gets its embeddings, heads and one layer at a time."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._module, self._device = copy.deepcopy(module).to(dtype), device
        self._on_host = {tensor: tensor.data for tensor in (*self._module.parameters(), *self._module.buffers())}
        layers = [layer for layer in self._module.modules() if isinstance(layer, PackedLayer)]
        self._outside_layers = self._on_host.keys() - {tensor for layer in layers for tensor in layer.parameters()}
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, _: self._fetch(layer.parameters()))
            layer.register_forward_hook(lambda layer, *_: self._release(layer.parameters()))

    def _fetch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._on_host[tensor].to(self._device)

    def _release(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._on_host[tensor]

    @contextmanager
    def holding(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[nn.Module]:
        for name, value in weights:
            self._module.get_parameter(name).data.copy_(value)
        self._fetch(self._outside_layers)
        try:
            yield self._module
        finally:
            self._release(self._on_host)


class Engine:
    def __init__(
        self, module: nn.Module, config: TrainingConfig, zero: ZeroConfig, ranks: Ranks, micro_batch_tokens: int
    ) -> None:
        """`module` holds fp32 weights on the CPU."""
        self.ranks, self.zero, self.module = ranks, zero, module
        self.micro_batch_tokens = micro_batch_tokens
        self._example_state = checked_example_state(config, ranks.device)
        self.moments = [name for name in OPTIMIZERS[config.optimizer].state if name in self._example_state]
        self.forward_time = Stopwatch(ranks.device)
        self.step_number = 0
        self.updates = 0  # Fewer than the steps, if fp16 has skipped some.
        # This rank's part of the square of each of `NORMS`, if the last step measured them.
        self.squared_norms: dict[str, Tensor] = {}
        self._seed, self._log_steps = config.seed, config.log_steps
        self.trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        # DeepSpeed would round frozen weights for good, and make the master weights from rounded ones.
        exact = {
            name: p.detach().clone()
            for name, p in module.named_parameters()
            if zero.precision != "fp32" or not p.requires_grad
        }
        self.frozen = {name: value for name, value in exact.items() if name not in self.trained}
        self._replica = _Replica(module, ranks.device, DTYPES[zero.precision]) if zero.stage == 3 else None
        in_layers = {p for layer in module.modules() if isinstance(layer, PackedLayer) for p in layer.parameters()}
        self._optimizer = build_optimizer(list(self.trained.values()), config, in_layers)
        self.deepspeed = internals.initialize(
            module, self._optimizer, copy.deepcopy(zero.deepspeed_config), ranks.device
        )
        internals.describe_partitions(self.deepspeed)
        if zero.precision != "fp32":
            for name, parameter in self.trained.items():
                internals.set_full(self.deepspeed, parameter, exact[name])
        if ranks.size == 1 and (zero.stage == 0 or zero.has_flat_gradients):
            internals.skip_exchange(self.deepspeed)
        if ranks.device.type == "cuda":
            internals.batch_gradient_kernels(self.deepspeed)
        is_guarded = zero.needs_one_gradient_order and ranks.size > 1
        self.gradient_order = GradientOrder(self.trained.values() if is_guarded else ())
        self.deepspeed.train()

    def seed_dropout(self, chunk: int) -> None:
        """Dropout follows from where a chunk stands, so a resumed step or a replayed chunk draws the same."""
        seed = int(fingerprint([self._seed, self.step_number, self.ranks.rank, chunk])[:15], 16)
        # torch.manual_seed also serves other kinds of device, and walks the stack for each that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def forward(self, *inputs: Any) -> Any:
        with self.forward_time:
            return self.deepspeed(*inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        """`loss` is this chunk's part of the global loss. DeepSpeed averages over ranks, so the sum is restored."""
        self.deepspeed.set_gradient_accumulation_boundary(last)
        self.deepspeed.backward(loss * self.ranks.size, scale_wrt_gas=False)

    def step(self, lr: float) -> tuple[Tensor, bool]:
        """Update the weights. Returns the gradient's norm before clipping, and whether the update was skipped."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        norm, self.squared_norms = None, {}
        is_logged = self.step_number % self._log_steps == 0
        weights = [weight.detach() for weight in internals.master_weights(self.deepspeed)] if is_logged else []
        change = list(torch._foreach_neg(weights)) if weights else []
        if self.zero.stage == 0:  # DeepSpeed reports no norm at this stage.
            norm = torch.nn.utils.get_total_norm(map(_gradient_or_zeros, self.trained.values()))
        try:
            self.deepspeed.step()
        except Exception as error:
            if "loss scale already at minimum" not in str(error):
                raise
            raise Diverged(f"fp16 overflows by step {self.step_number:,}, even without loss scaling") from None
        if not self.deepspeed.was_step_applied():
            return torch.tensor(torch.nan), True
        self.updates += 1
        if weights:
            torch._foreach_add_(change, weights)
            copies = 1 if self.zero.stage else self.ranks.size
            for name, tensors in zip(NORMS, (weights, change), strict=True):
                squares = torch.stack(torch._foreach_norm(tensors)).square().sum() / copies
                self.squared_norms[name] = squares.to(self.ranks.device)
        norm = torch.as_tensor(self.deepspeed.get_global_grad_norm() if norm is None else norm).detach()
        # Offloading leaves it on the CPU. Stage 3 adds up in fp64, in an order that differs on a process's first step.
        norm = norm.to(self.ranks.device, torch.float32)
        return torch.where(norm < 0, torch.nan, norm), False  # DeepSpeed writes -1 for a norm that is not finite.

    @property
    def loss_scale(self) -> float:
        return float(getattr(self.deepspeed.optimizer, "loss_scale", 1.0)) if self.zero.precision == "fp16" else 1.0

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter in fp32, one at a time. All ranks must go through all of them."""
        yield from self.frozen.items()
        for name, parameter in self.trained.items():
            yield name, internals.get_full(self.deepspeed, parameter)

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """As `weights`, but named MOMENT/PARAMETER. There is none before the first update."""
        if self.updates:
            internals.link_optimizer_state(self.deepspeed)
            for moment, (name, parameter) in itertools.product(self.moments, self.trained.items()):
                yield f"{moment}/{name}", internals.get_full(self.deepspeed, parameter, moment)

    def load_optimizer_state(self, updates: int, stored: Callable[[str], Mapping[str, Tensor]]) -> None:
        """`stored` gives a moment's tensors by parameter name."""
        self.updates = updates
        if updates:
            internals.create_optimizer_state(self.deepspeed, self._example_state, updates)
            for moment in self.moments:
                values = stored(moment)
                for name, parameter in self.trained.items():
                    internals.set_full(self.deepspeed, parameter, values[name], moment)

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """The current model for inference, which each rank can call without the others."""
        whole = nullcontext(self.module) if self._replica is None else self._replica.holding(self.weights())
        with whole as module, torch.no_grad():
            try:
                yield module.eval()
            finally:
                module.train()
