"""Reading the YAML files that users write: recipes and site profiles."""

from pathlib import Path
from typing import Any

import yaml

from polyenc_core.errors import UserError
from shards.text.files.opening import read_lines


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 would read the time limit 12:00:00 as 43200, and an account named 007 or `no` as something else again.
# Every scalar but null stays text, and the typed settings convert it.
_Loader.yaml_implicit_resolvers = {
    first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load("".join(line for _, line in read_lines(path)), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{where}: not valid YAML ({getattr(error, 'problem', error)}). Fix it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of `key: value`.")
    return {str(key).replace("-", "_"): value for key, value in content.items()}
