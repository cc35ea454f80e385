"""A function's signature and help from a class of arguments."""

import inspect
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from polyenc.flags import help_of
from polyenc_core.errors import suggestion
from polyenc_core.settings import Settings

Keywords = ParamSpec("Keywords")
Returned = TypeVar("Returned")
Given = dict[str, Any]


def _parameter(arguments: type[Settings], settings: type[Settings], key: str) -> inspect.Parameter:
    field = arguments.model_fields[key]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if field.kw_only is False else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if field.is_required() else field.default
    if key in settings.model_fields:
        default = "auto" if settings.rule_text(key) else settings.model_fields[key].default
    return inspect.Parameter(key, kind, default=default, annotation=field.annotation)


def _help_line(arguments: type[Settings], settings: type[Settings], key: str) -> str:
    text = help_of(settings, key) if key in settings.model_fields else arguments.model_fields[key].description
    return textwrap.fill(f"{key}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


def with_keywords(
    arguments: Callable[Keywords, Settings], settings: type[Settings]
) -> Callable[[Callable[[Given], Returned]], Callable[Keywords, Returned]]:
    """The function then takes what the class `arguments` takes, for type checkers and for `help` alike.

    Its body gets only the arguments that were given, since a key that is left out follows a recipe or a rule.
    """
    declared = cast(type[Settings], arguments)
    parameters = sorted(
        (_parameter(declared, settings, key) for key in declared.model_fields),
        key=lambda parameter: (parameter.kind, parameter.default is not parameter.empty, parameter.name),
    )

    def decorate(body: Callable[[Given], Returned]) -> Callable[Keywords, Returned]:
        signature = inspect.signature(body).replace(parameters=parameters)

        @wraps(body)
        def function(*args: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            for key in keywords.keys() - signature.parameters.keys():
                raise TypeError(f"{body.__name__}() has no keyword '{key}'. {suggestion(key, signature.parameters)}")
            return body(dict(signature.bind(*args, **keywords).arguments))

        lines = "\n".join(_help_line(declared, settings, name) for name in signature.parameters)
        function.__doc__ = f"{inspect.getdoc(body)}\n\nArgs:\n{lines}"
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate
