"""What the fork server imports once, so that no child spends seconds on it."""

import importlib

for name in (
    "pretrain.engine.loop",  # First, since it sets DeepSpeed up.
    "deepspeed.runtime.zero.muon.muon_optimizer",  # `initialize` imports this, and with it torch's compiler.
    "finetune.evaluation.evaluate",
    "finetune.training.task",
    "polyenc.commands.training",
    "pretrain.export",
    "pretrain.task",
    "pytest",
    "transformers.models.bert.modeling_bert",
    "webdataset",
):
    importlib.import_module(name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
