"""Telling `[speaker, text]` from `[question, answer]`, by what stands first in such pairs."""

import re
from collections.abc import Sequence

ASSISTANTS = frozenset({"assistant", "gpt", "bot", "model", "ai", "chatgpt", "response", "/inst"})
_ROLES = ASSISTANTS | {"user", "human", "system", "customer", "client", "agent", "operator", "action"}
# Scripts without spaces can hold a whole question in a few characters.
_NAME = re.compile(r"(?:[0-9A-Za-zÀ-ӿ_.'#@-]{1,30}+ ?){1,3}(?<!\.):?|\w{1,5}")


def is_role(name: object) -> bool:
    return isinstance(name, str) and name.casefold() in _ROLES


def are_speakers(conversations: Sequence[Sequence[object]]) -> bool:
    """Whether these items of each conversation are all short, and are roles, come again or have capitals."""
    names = [str(name)[:100] for conversation in conversations for name in conversation]
    if not names or not all(map(_NAME.fullmatch, names)):
        return False
    longer = [list(map(str, conversation)) for conversation in conversations if len(conversation) > 1]
    return (
        all(is_role(name) or name.isdecimal() for name in names)
        or any(2 * len(set(turns)) <= len(turns) + 1 for turns in longer)
        or bool(longer and (2 * len(set(names)) <= len(names) or all(name == name.title() for name in names)))
    )
