"""The options of a ParlAI agent that decide its scores, and the values of them that polyenc can reproduce."""

from pathlib import Path

from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import Json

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
