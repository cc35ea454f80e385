"""From a command to a job. The source, the objective and the head come first, then the recipe's section, then rules."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.config import DATA_RULES, FinetuneConfig, Rules, with_added_rows
from finetune.data.example_set import TaskShape
from finetune.data.splitting import SplitOptions, TrainingFile, cached_counts
from finetune.job import FinetuneJob
from finetune.keys import DEFAULT_ARCH, Facts
from finetune.model.heads import HEADS
from finetune.objectives import OBJECTIVES
from finetune.sources import open_source
from finetune.starting_point import continued_values, data_for_recalibration, starting_design
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import content_fingerprint, fingerprint
from polyenc_core.settings import Rule
from pretrain.engine.recipes import GIVEN, RULE, STORED, Values, overlay, read_sections, resolve
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.model.model_files import check_vocabulary
from shards.text.files.inputs import expand_inputs
from shards.text.files.opening import read_head

RECIPES = Path(__file__).parent / "recipes"
# What `--dry-run` shows as the source of a value.
FROM_INIT, UNUSED = "the model of --init", "not used by this head and objective"


def given_values(recipe: str | None, flags: Values) -> Values:
    """With the recipe's section for the head, if that is named already."""
    values, sections = read_sections(recipe, RECIPES, with_added_rows(), HEADS)
    return overlay(overlay(values, sections.get(str({**values, **flags}.get("arch")), {})), flags)


def _file_fingerprint(name: str) -> str:
    paths = expand_inputs([name])
    for path in paths:
        read_head(path)  # It explains a file that cannot be read.
    return fingerprint([content_fingerprint(path) for path in paths])


class _Inputs:
    def __init__(self, asked: FinetuneConfig, run: RunFolder) -> None:
        names = {f"--{key}": getattr(asked, key) for key in ("train", "valid", "answers", "candidates")}
        files = {flag: _file_fingerprint(name) for flag, name in names.items() if name}
        start = open_source(str(asked.init))
        if start.folder.resolve().is_relative_to(run.model.resolve()):
            raise UserError(
                f"--init {start.name} is the model of {run.path}, which this run would replace. Choose another --out."
            )
        if not run.earlier():
            check_vocabulary(start.encoder, start.tokenizer.size, start.name)
        self.fingerprints = {**files, "--init": start.fingerprint()}
        # A run with other inputs or settings is refused later, so its counts do no harm here.
        self.counts = (cached_counts(run.cache) if run.earlier() else None) or {}
        self.file = None if self.counts else TrainingFile.read(asked)
        self.facts = Facts(start, self.file.shape if self.file else TaskShape(**self.counts.get("shape", {})))


def _named_head(asked: FinetuneConfig, named: Collection[str]) -> str | None:
    """--arch, or else the only head that uses one of the keys, as poly does --codes."""
    if "arch" in asked.model_fields_set:
        return asked.arch
    users = ([name for name, head in HEADS.items() if key in head.key_names] for key in named if getattr(asked, key))
    return next((names[0] for names in users if len(names) == 1), None)


def _default_heads(asked: FinetuneConfig, named: Collection[str], sections: Collection[str], facts: Facts) -> list[str]:
    """In the order of preference. Unless the start has a head, one that uses the keys and the recipe comes first."""
    likely = facts.start.arch(asked.model_dump(exclude_unset=True)) or DEFAULT_ARCH
    heads = [likely, DEFAULT_ARCH, *HEADS]
    if facts.start.design or HEADS[likely].reads_pairs:
        return heads
    keys = {key for key in named if getattr(asked, key) and any(key in head.key_names for head in HEADS.values())}
    return sorted(
        heads, key=lambda name: (not keys <= HEADS[name].key_names, HEADS[name].reads_pairs, name not in sections)
    )


def _choose(asked: FinetuneConfig, named: Collection[str], sections: Collection[str], facts: Facts) -> tuple[str, str]:
    """The objective and the head. `asked` has a stored or parent run's keys under the `named` ones."""
    if head := _named_head(asked, named):
        asked = asked.model_copy(update={"arch": head})
    heads = [head] if head else _default_heads(asked, named, sections, facts)
    suiting = (name for name, row in reversed(OBJECTIVES.items()) if row.suits(asked, HEADS[heads[0]], facts))
    objective = asked.objective if "objective" in asked.model_fields_set else next(suiting)
    fitting = [name for name, row in HEADS.items() if OBJECTIVES[objective].trains(row)]
    if not set(heads) & set(fitting):
        is_kept = "objective" in asked.model_fields_set and "objective" not in named
        cure = "A resumed run or a branch keeps its model, so start a new run" if is_kept else "Change one of them"
        raise UserError(f"objective={objective} trains --arch {' or '.join(fitting)}, and not {head}. {cure}.")
    return objective, next(name for name in heads if name in fitting)


def _rules(config: FinetuneConfig) -> Rules:
    """Those of the keys that the run uses. Its rows' defaults replace them, but the batch stays within the data."""

    def rule_of(default: Any) -> Rule[FinetuneConfig, Facts]:
        return Rule("", default if callable(default) else lambda *_: default)

    of_rows = {key: rule_of(default) for key, default in config.row_defaults.items() if key != "global_batch_size"}
    return {key: rule for key, rule in {**config.rules, **of_rows}.items() if config.uses(key)}


def _check_keys(config: FinetuneConfig, named: Collection[str], flags: Values, facts: Facts) -> None:
    """A recipe may list a key that has no use at its usual value, as a run's config.yaml does."""
    for key in sorted(key for key in named if not config.uses(key) and getattr(config, key)):
        rule = config.rules.get(key)
        usual = type(config).model_fields[key].default, rule and rule.value(config, facts)
        if key in flags or getattr(config, key) not in usual:
            users = [f"--arch {name}" for name, head in HEADS.items() if key in head.key_names]
            users += [f"objective={name}" for name, row in OBJECTIVES.items() if key in row.key_names]
            raise UserError(
                f"This run has --arch {config.arch} and objective={config.objective}, and so no use for "
                f"{config.spelling(key)}. Leave it out, or choose {' or '.join(users)}."
            )
    for key, value in OBJECTIVES[config.objective].requires.items():
        if getattr(config, key) != value:
            raise UserError(f"objective={config.objective} needs {key}={json.dumps(value)}. Change one of them.")


def plan_finetuning(
    values: Values, run: RunFolder, recipe: str | None = None, flags: Values | None = None
) -> FinetuneJob:
    """`values` are the `given_values` of the `recipe` and the `flags`, over those of a branch's parent."""
    settings, flags = with_added_rows(), values if flags is None else flags
    resumed = run.inherited(FinetuneJob.kind, settings)
    top, sections = read_sections(recipe, RECIPES, settings, HEADS)
    asked = settings.build(overlay(resumed, values))
    if (run.earlier() or {}).get("total_steps") == 0 and not asked.is_only_fitted:
        raise UserError(f"{run.path} was set up for --steps 0. To train, choose another --out, or add --overwrite.")
    if not asked.train:
        values = {**values, **data_for_recalibration(asked)}

    # The source, the objective and the head.
    asked = settings.build(overlay(resumed, values))
    inputs = _Inputs(asked, run)
    named = [key for key, value in {**top, **flags}.items() if value != "auto"]
    name, arch = _choose(asked, named, [head for head in sections if sections[head]], inputs.facts)

    # The recipe's section, which may change what is read.
    values = overlay(overlay(values, section := sections.get(arch, {})), flags)
    before, asked = asked, settings.build(overlay(resumed, values))
    if any(getattr(before, key) != getattr(asked, key) for key in ("init", *SplitOptions.model_fields)):
        inputs = _Inputs(asked, run)

    # The rules: those of the model, and once the data is split, the others.
    objective, facts = OBJECTIVES[name], inputs.facts
    continued = continued_values(facts.start, {**asked.model_dump(exclude_unset=True), "arch": arch})
    stored = {**continued, **objective.requires, "objective": name, "arch": arch, **resumed}
    rules = _rules(asked.model_copy(update={"objective": name, "arch": arch}))
    config, _ = resolve(settings, values, stored, {key: rules[key] for key in rules if key not in DATA_RULES}, facts)
    if not resumed:  # An earlier release may have accepted more.
        _check_keys(config, {*top, *section, *flags} & asked.model_fields_set, flags, facts)
    head_config = starting_design(facts.start, config)
    data = objective.split(inputs.file, config) if inputs.file else None
    counts = data.counts() if data else inputs.counts
    facts = replace(facts, examples=counts["train"])
    config, sources = resolve(settings, values, stored, rules, facts)
    objective.check(config, facts)
    if config.global_batch_size > facts.examples:
        raise UserError(
            f"{config.train} gives {facts.examples:,} training examples, too few for a batch of "
            f"{config.global_batch_size}. Add examples, or lower --global-batch-size."
        )

    for key, source in sources.items():
        if source == STORED and key not in resumed:
            source = FROM_INIT if key in continued else RULE
        if source == RULE and not settings.rule_text(key):
            source = f"default of objective={name} or --arch {arch}"
        sources[key] = source if config.uses(key) or source == GIVEN else UNUSED
    steps_per_epoch = facts.examples / config.global_batch_size
    return FinetuneJob(
        config, sources, inputs.fingerprints, steps_per_epoch, head_config, counts, [data] if data else []
    )
