"""Where a key's value comes from: the command line, a recipe (a YAML file), the stored run, a rule or its default."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from polyenc_core.errors import UserError, suggestion
from polyenc_core.settings import Facts, Rule, Settings
from shards.text.files.yaml_files import read_mapping

Values = dict[str, Any]
Config = TypeVar("Config", bound=Settings)
GIVEN, PARENT, STORED, RULE, DEFAULT = "given", "parent run", "stored run", "rule", "default"


def read_recipe(name: str | None, shipped: Path) -> Values:
    """A recipe's keys and sections, over those of the shipped recipe that it `extends`."""
    if name is None:
        return {}
    recipes = {path.stem: path for path in shipped.glob("*.yaml")}
    if name not in recipes and not Path(name).is_file():
        raise UserError(f"{name} is neither a shipped recipe nor a file. {suggestion(name, recipes)}")
    values = read_mapping(recipes.get(name, Path(name)))
    if (parent := values.pop("extends", None)) is not None and str(parent) not in recipes:
        raise UserError(f"{name} extends {parent}, which is no shipped recipe. {suggestion(str(parent), recipes)}")
    inherited = read_recipe(parent, shipped)
    for section, keys in values.items():
        if isinstance(keys, dict) and isinstance(inherited.get(section), dict):
            values[section] = overlay(inherited[section], keys)
    return overlay(inherited, values)


def read_sections(
    name: str | None, shipped: Path, settings: type[Settings], sections: Collection[str]
) -> tuple[Values, dict[str, Values]]:
    """A recipe's top-level keys, and those of each section, which apply only to the head or the size of that name."""
    values = read_recipe(name, shipped)
    by_section = {section: values.pop(section, None) or {} for section in sections}
    for keys in (values, *by_section.values()):
        if not isinstance(keys, dict):
            raise UserError(f"{name}: {', '.join(sections)} must each hold lines of `key: value`.")
        for key in keys:
            settings.check_key(key, str(name))
    return values, by_section


def overlay(below: Values, above: Values) -> Values:
    """`above` wins. A length replaces the other kind of length, and one dropout replaces all."""
    replaced: set[str] = set()
    if above.get("steps") is not None or above.get("epochs") is not None:
        replaced |= {"steps", "epochs"}
    if "dropout" in above:
        replaced.add("attention_dropout")
    return {**{key: value for key, value in below.items() if key not in replaced}, **above}


def resolve(
    settings: type[Config], values: Values, stored: Values, rules: Mapping[str, Rule[Config, Facts]], facts: Facts
) -> tuple[Config, dict[str, str]]:
    """The config that a run uses, and the source of each key.

    `values`, from the command line and the recipe, win over the `stored` run's, and those over the rules.
    Each rule sees the results of the rules before it.
    """
    given = {key: values[key] for key in settings.build(values).model_fields_set}
    config = settings.build(chosen := overlay(stored, given))
    for key, rule in rules.items():
        if key not in chosen and key in (chosen := overlay({key: rule.value(config, facts)}, chosen)):
            config = config.model_copy(update={key: chosen[key]})
    sources = dict.fromkeys(settings.model_fields, DEFAULT)
    for key in chosen:
        sources[key] = GIVEN if key in given else STORED if key in stored else RULE
    return settings.build(chosen), sources
