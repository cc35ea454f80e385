"""A ParlAI model's files and options. Two of the files can be pickles, and no code that those name is run."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json

_OPT_CLASSES = ("parlai.core.opt.Opt", "parlai.core.utils.Opt", "parlai.utils.misc.Opt")
# Older files hold these beside the weights, as part of the options or of the optimizer's state.
_OTHER_CLASSES = (
    "parlai.core.dict._BPEHelper",
    "parlai.utils.fp16.DynamicLossScaler",
    "apex.amp.scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    "apex.fp16_utils.loss_scaler.LossScaler",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
)
# Those of the released models. A .opt file that lacks one gets a warning.
_RELEASED: Json = {
    "variant": "xlm",
    "activation": "gelu",
    "n_heads": 12,
    "embeddings_scale": False,
    "output_scaling": 0.06,
    "dict_tokenizer": "bpe",
    "dict_lower": True,
    "dict_endtoken": "__start__",
}
_PARLAI_DEFAULTS: Json = {
    "dict_nulltoken": "__null__",
    "dict_starttoken": "__start__",
    "dict_unktoken": "__unk__",
    "polyencoder_type": "codes",
    "poly_n_codes": 64,
}
_Values = dict[str, tuple[object, ...]]
_ENCODER: _Values = {
    "variant": ("xlm", "bart"),  # In an encoder, these two are the same.
    "activation": ("gelu", "relu"),
    "dict_tokenizer": ("bpe",),
    "special_tok_lst": (None, ""),
}
_RANKER: _Values = {
    "reduction_type": (None, "mean", "first"),
    "delimiter": (None, "\n"),
    "history_add_global_end_token": (None,),
    **dict.fromkeys(("person_tokens", "history_reversed", "add_p1_after_newln"), (None, False)),
}
# The values that polyenc has an equal of, for what the model is imported as. None stands for an absent option.
_SUPPORTED: dict[str, _Values] = {
    "encoder": _ENCODER,
    "cross": _ENCODER | _RANKER,
    "bi": _ENCODER | _RANKER | {"use_memories": (None, False)},
    "poly": _ENCODER
    | _RANKER
    | {
        "polyencoder_type": ("codes", "n_first"),
        "poly_attention_type": (None, "basic"),
        "codes_attention_type": (None, "basic"),
        "polyencoder_attention_keys": (None, "context"),
    },
}


class _StandIn(dict[str, Any]):
    """Takes the place of an object, and does nothing. Of an `Opt` it keeps the options."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, tuple) and state and isinstance(state[-1], dict):
            self.update(state[-1])


class _OptionsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in (*_OPT_CLASSES, *_OTHER_CLASSES):
            raise pickle.UnpicklingError(f"it names {module}.{name}, and polyenc runs no code from a file")
        return _StandIn


def read_beside(model: Path, suffix: str) -> bytes:
    path = model.with_name(model.name + suffix)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. A ParlAI model needs its .opt, .dict and .dict.codecs beside it."
        ) from None


def read_lines(model: Path, suffix: str) -> list[str]:
    return [line.decode(errors="ignore") for line in read_beside(model, suffix).splitlines() if line]


def read_options(model: Path) -> Json:
    """JSON, or a pickle in older models."""
    content = read_beside(model, ".opt")
    try:
        is_json = content.lstrip().startswith(b"{")
        return dict(json.loads(content) if is_json else _OptionsUnpickler(io.BytesIO(content)).load())
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{model}.opt holds no ParlAI options: {first_line(error)} Download it again.") from None


def read_weights(model: Path) -> dict[str, Tensor]:
    """In fp32."""
    try:
        with torch.serialization.safe_globals([(_StandIn, name) for name in (*_OPT_CLASSES, *_OTHER_CLASSES)]):
            stored = torch.load(model, map_location="cpu", weights_only=True)
        return {name.removeprefix("module."): value.detach().float() for name, value in stored["model"].items()}
    except Exception as error:  # Likewise.
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{model} names {named[1]}, and polyenc runs no code from a file. If you trust it, load it with "
                "ParlAI, and save only its 'model' entry."
            ) from None
        raise UserError(
            f"{model} is no ParlAI model, or is damaged. Give the file with the weights, which is usually named model."
        ) from None


def checked_options(stored: Json, kind: str, model: Path) -> Json:
    options = {**_RELEASED, **_PARLAI_DEFAULTS, **stored}
    for key, values in _SUPPORTED[kind].items():
        if options.get(key) not in values:
            raise UserError(
                f"{model} was trained with --{key.replace('_', '-')} {options[key]!r}, which polyenc has no equal of. "
                "Choose a model with the options of the paper."
            )
    if absent := [f"{key}={value}" for key, value in _RELEASED.items() if key not in stored]:
        warn(f"{model}.opt lacks some options, so it gets those of the paper's models: {', '.join(absent)}.")
    return options
