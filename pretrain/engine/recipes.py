"""Recipes: YAML files of keys, which the command line overrides."""

from pathlib import Path
from typing import Any

from polyenc_core.errors import UserError, suggestion
from shards.text.yaml_files import read_mapping

Values = dict[str, Any]


def read_recipe(name: str | None, shipped: Path) -> Values:
    if name is None:
        return {}
    recipes = {path.stem: path for path in shipped.glob("*.yaml")}
    if name not in recipes and not Path(name).is_file():
        raise UserError(f"{name} is neither a shipped recipe nor a file. {suggestion(name, recipes)}")
    return read_mapping(recipes.get(name, Path(name)))


def overlay(below: Values, above: Values) -> Values:
    """`above` wins. A length replaces the other kind of length, and one dropout replaces all."""
    replaced: set[str] = set()
    if above.get("steps") is not None or above.get("epochs") is not None:
        replaced |= {"steps", "epochs"}
    if "dropout" in above:
        replaced.add("attention_dropout")
    return {**{key: value for key, value in below.items() if key not in replaced}, **above}
