"""A checkpoint as Hugging Face's pre-training model."""

from pathlib import Path

from polyenc_core.storage import staged
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.saving.tensors import StoredTensors, load_weights
from pretrain.formats import ENCODER
from pretrain.model.model_files import usable_positions
from pretrain.model.start_files import copy_sentence_files, restore_start_files
from pretrain.model_card import provenance, save_with_tokenizer, write_card
from pretrain.starting_model import starting_model

_USE = """from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
outputs = AutoModel.from_pretrained(folder)(**tokenizer("an input", "its label", return_tensors="pt"))"""


def export_encoder(run: RunFolder, checkpoint: Path, out: Path) -> None:
    model = starting_model(run.model_config)
    load_weights(model, StoredTensors(checkpoint))
    origin = provenance(run, checkpoint)
    summary = (
        f"A {type(model).__name__} of {model.config.num_hidden_layers} layers and width {model.config.hidden_size}, "
        f"with {usable_positions(model.config.to_dict()):,} positions."
    )
    with staged(out, ENCODER) as folder:
        save_with_tokenizer(model, run, folder)
        restore_start_files(run.model_config, folder)
        copy_sentence_files(run.model_config, folder)
        write_card(folder, "library_name: transformers\npipeline_tag: fill-mask", summary, _USE, origin)
        recorded = {key: value for key, value in run.description().items() if key == "contrastive"}
        ENCODER.seal(folder, origin | recorded)
