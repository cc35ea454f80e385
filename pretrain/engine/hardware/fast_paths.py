"""Which fast paths a run takes."""

from torch import nn

from polyenc_core.console import log, warn
from pretrain.engine.cluster.ranks import Ranks
from pretrain.engine.config import TrainingConfig
from pretrain.engine.zero.config import ZeroConfig
from pretrain.engine.zero.engine import DTYPES
from pretrain.engine.zero.optimizer import has_odd_size
from pretrain.model.layers import PackedLayer, compile_problem

FLASH, COMPILED = "flash attention", "compiled layers"


def _why_not_compile(
    module: nn.Module, layers: list[PackedLayer], config: TrainingConfig, zero: ZeroConfig, ranks: Ranks
) -> str | None:
    if config.compile is False:
        return "compile is false"
    if zero.stage == 3:
        return "ZeRO-3 swaps weights inside the layers"
    if config.compile == "auto" and ranks.device.type != "cuda":
        return "on a CPU it needs compile=true"
    # The optimizer puts odd sizes last, which keeps the other weights aligned unless DeepSpeed reorders them.
    owners = [module] if zero.deepspeed_config["zero_optimization"].get("round_robin_gradients") else layers
    if ranks.device.type == "cuda" and any(has_odd_size(p) for owner in owners for p in owner.parameters()):
        return "some weights would not be aligned to 16 bytes"
    return None


def is_compiled(module: nn.Module) -> bool:
    return any(layer.is_compiled for layer in module.modules() if isinstance(layer, PackedLayer))


def choose_fast_paths(
    module: nn.Module, config: TrainingConfig, zero: ZeroConfig, ranks: Ranks
) -> dict[str, str | None]:
    """Turn on those that pass their checks. Returns, for each, None if it is on and else the reason."""
    layers = [layer for layer in module.modules() if isinstance(layer, PackedLayer)]
    trained = [layer for layer in layers if all(parameter.requires_grad for parameter in layer.parameters())]
    if not trained:
        reason = "this architecture runs padded"
        if config.compile is True and ranks.is_first:
            warn(f"The layers are not compiled, since {reason}.")
        return {FLASH: reason, COMPILED: reason}
    device, dtype = ranks.device, DTYPES[zero.precision]
    variants = {layer.variant: layer for layer in trained}.values()
    flash = next(filter(None, [layer.choose_attention(device, dtype).why_not_flash for layer in variants]), None)
    if not (compiled := _why_not_compile(module, trained, config, zero, ranks)):
        if ranks.is_first:
            log("Compiling the layers, which can take a minute. --set compile=false skips that.")
        problems = (compile_problem(layer, device, dtype) for layer in variants)
        # All ranks or none, since compiled layers yield their gradients in another order.
        compiled = next(filter(None, ranks.gather(next(filter(None, problems), None))), None)
        if compiled and ranks.is_first:
            warn(f"The compiled layers are not used ({compiled}). Training is right, but slower.")
    for layer in trained:
        layer.is_compiled = not compiled
    return {FLASH: flash, COMPILED: compiled}
