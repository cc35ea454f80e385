"""Loading a Hugging Face model's weights."""

from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from polyenc_core.errors import UserError, first_line


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> tuple[Any, set[str]]:
    """A model in fp32 from safetensors, without remote code; and the weights that the folder lacked."""
    # Its progress bar would leave a thread in the caller's process, and fix multiprocessing's start method.
    earlier_hook = set_tqdm_hook(lambda _, args, keywords: EmptyTqdm(*args, **keywords))
    try:
        model, report = model_class.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # By default a CUDA model would fetch kernels from the Hub, and run them.
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # transformers, safetensors and json each have their own kinds.
        raise UserError(
            f"Cannot load the model in {folder}: {first_line(error)} It needs a whole config.json and "
            "model.safetensors."
        ) from None
    finally:
        set_tqdm_hook(earlier_hook)
    return model, set(report["missing_keys"])
