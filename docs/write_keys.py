"""Write the generated part of reference/keys.md from the settings classes: `python docs/write_keys.py`."""

import re
from collections import defaultdict
from pathlib import Path

from finetune.config import with_added_rows
from polyenc.flags import help_of
from polyenc.serving.config import ServeConfig
from pretrain.config import PretrainConfig
from pretrain.engine.config import TrainingConfig
from shards.config import ShardConfig
from shards.text.options import ReadOptions
from slurm.site import Site

PAGE = Path(__file__).parent / "reference/keys.md"
MARK = "<!-- docs/write_keys.py writes what follows. -->\n"
COMMANDS = {
    "`shard` and `tokenizer`": ShardConfig,
    "`pretrain`": PretrainConfig,
    "`finetune`": with_added_rows(),
    "`submit` and site profiles": Site,
    "`serve`": ServeConfig,
}


def item(settings, key):
    name = f"`{settings.spelling(key)}`" + "†" * (
        issubclass(settings, TrainingConfig) and settings.trait(key, "runtime")
    )
    text = re.sub(r"([\\*_<\[\]])", r"\\\1", help_of(settings, key))
    return f"- {name}: {text}\n"


def section(title, settings, keys):
    groups = defaultdict(str)
    for key in keys:
        groups[settings.heading_of(key)] += item(settings, key)
    headed = (
        f"**{heading[0].upper()}{heading[1:]}**\n\n" * (len(groups) > 1) + text for heading, text in groups.items()
    )
    return "\n".join([f"## {title}\n", *headed])


def generated():
    finetune = COMMANDS["`finetune`"]
    alike = [key for key in TrainingConfig.model_fields if item(PretrainConfig, key) == item(finetune, key)]
    sections = [section("Every command that reads text", ReadOptions, ReadOptions.model_fields)]
    for title, settings in COMMANDS.items():
        if settings is PretrainConfig:
            sections.append(section("`pretrain` and `finetune`", settings, alike))
        shown = alike * issubclass(settings, TrainingConfig) + [*ReadOptions.model_fields] * issubclass(
            settings, ReadOptions
        )
        sections.append(section(title, settings, [key for key in settings.model_fields if key not in shown]))
    return "\n" + "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + generated(), encoding="utf-8")
