"""A run's model as a folder that `Ranker` loads."""

from pathlib import Path

from finetune.formats import RANKER
from finetune.model.towers import Model
from finetune.sources.fine_tuned import RANKER_USE, seal_ranker
from finetune.training.starting_model import read_configs
from polyenc_core.storage import Json, staged
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.start_files import restore_start_files
from pretrain.model_card import save_with_tokenizer, write_card


def write_ranker(run: RunFolder, model: Model, origin: Json, out: Path) -> None:
    head_config, tower = read_configs(run.model_config)
    summary = f"A {head_config} that ranks candidate texts for a context. Each tower is a {tower.model_type} model."
    with staged(out, RANKER) as folder:
        for name, weights in model.towers.items():
            save_with_tokenizer(weights, run, folder / name)
            restore_start_files(run.model_config, folder / name)
        write_card(folder, "library_name: polyenc\npipeline_tag: text-ranking", summary, RANKER_USE, origin)
        seal_ranker(folder, head_config, model.head.state_dict(), origin)
