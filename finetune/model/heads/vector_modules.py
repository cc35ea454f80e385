"""What may follow the pooling: the further modules of a sentence-transformers model, and unit length."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.model.heads.head import HeadOptions, VectorModule, Weights
from polyenc_core.settings import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor


class ModuleKeys(Settings):
    """A head with these also takes several poolings, and leaves a prompt out of them where its start did."""

    heading = "dual encoders"

    keep_modules: bool = setting(False, "Continue the modules that follow the pooling in --init, such as Dense.")
    normalize: bool = setting(False, "Use unit vectors times output_scale, so that a bi-encoder scores by cosine.")


def weight_name(number: int, part: str) -> str:
    return f"module_{number}_{part}"


def is_module_weight(name: str) -> bool:
    return name.startswith("module_")


def weight_shapes(module: VectorModule, width: int) -> dict[str, tuple[int, ...]]:
    """For vectors that come with this `width`."""
    if module.kind == "layer_norm":
        return {"weight": (width,), "bias": (width,)}
    shapes: dict[str, tuple[int, ...]] = {}
    if module.kind == "dense":
        shapes["weight"] = (module.width, width)
        if module.bias:
            shapes["bias"] = (module.width,)
        if module.residual and module.width != width:
            shapes["residual"] = (module.width, width)
    return shapes


def initial_weights(options: HeadOptions, width: int, code_range: float) -> dict[str, Tensor]:
    """Placeholders for the starting model's weights."""
    import torch

    weights, width = {}, width * len(options.poolings)
    for number, module in enumerate(options.modules):
        for part, shape in weight_shapes(module, width).items():
            weights[weight_name(number, part)] = torch.zeros(shape)
        width = module.width
    return weights


def _apply(number: int, module: VectorModule, vectors: Tensor, weights: Weights) -> Tensor:
    from torch.nn import functional

    def weight(part: str) -> Tensor:
        return weights(weight_name(number, part))

    if module.kind == "normalize":
        return functional.normalize(vectors, dim=-1)
    if module.kind == "truncate":
        return vectors[..., : module.width]
    if module.kind == "layer_norm":
        return functional.layer_norm(vectors, [module.width], weight("weight"), weight("bias"))
    result = functional.linear(vectors, weight("weight"), weight("bias") if module.bias else None)
    if module.activation != "identity":
        result = getattr(functional, module.activation)(result)
    if module.residual:
        result = result + (vectors if vectors.shape == result.shape else functional.linear(vectors, weight("residual")))
    return result


def apply_modules(vectors: Tensor, options: HeadOptions, weights: Weights) -> Tensor:
    """[..., width], made from the scaled outputs. The modules were trained without the scale, so it moves past them."""
    from torch.nn import functional

    if not options.modules and not options.normalize:
        return vectors
    vectors = vectors / options.output_scale
    for number, module in enumerate(options.modules):
        vectors = _apply(number, module, vectors, weights)
    return options.output_scale * (functional.normalize(vectors, dim=-1) if options.normalize else vectors)
