"""Telling `[speaker, text]` from `[question, answer]`, by what stands first in such pairs."""

import re
from collections.abc import Callable, Sequence

ASSISTANTS = frozenset({"assistant", "gpt", "bot", "model", "ai", "chatgpt", "response", "/inst"})
_ROLES = ASSISTANTS | {"user", "human", "system", "customer", "client", "agent", "operator", "action"}
# Scripts without spaces can hold a whole question in a few characters.
_NAME = re.compile(r"(?:[0-9A-Za-zÀ-ӿ_.'#@-]{1,30}+ ?){1,3}(?<!\.)|\w{1,5}")


def is_role(name: object) -> bool:
    return isinstance(name, str) and name.strip(" .:").casefold() in _ROLES


def are_speakers(conversations: Sequence[Sequence[object]]) -> bool:
    """Whether these items of each conversation are nearly all short, and are roles, come again or have capitals."""
    turns = [[str(name)[:100].strip(" :") for name in conversation] for conversation in conversations]
    names, longer = [name for names in turns for name in names], [names for names in turns if len(names) > 1]

    def nearly_all(fits: Callable[[str], object]) -> bool:
        return sum(bool(fits(name)) for name in names) >= 0.9 * len(names) > 0

    if nearly_all(lambda name: is_role(name) or name.isdecimal()):
        return True
    recurs = 2 * len(set(names)) <= len(names) or any(2 * len(set(each)) <= len(each) + 1 for each in longer)
    return bool(longer) and nearly_all(_NAME.fullmatch) and (recurs or nearly_all(str.istitle))
