"""Typed settings. One class gives a command its keys, defaults, flags and help."""

import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from polyenc_core.errors import UserError, suggestion
from polyenc_core.urls import redact

Config = TypeVar("Config")
Facts = TypeVar("Facts")


@dataclass(frozen=True)
class Rule(Generic[Config, Facts]):
    """What `auto` means for a key: in words for the help, and from the other keys and facts about the inputs."""

    text: str
    value: Callable[[Config, Facts], object]


def setting(
    default: Any, text: str, *, flag: str | None = None, runtime: bool = False, auto: str | None = None, **bounds: Any
) -> Any:
    """Declare a key. `flag` gives it a flag, and names the flag's value in the help.

    A `runtime` key may change when work resumes; every other key defines the result.
    `auto` describes a value that is only worked out where it is used, such as on the GPU.
    """
    return Field(
        default, description=text, json_schema_extra={"flag": flag, "runtime": runtime, "auto": auto}, **bounds
    )


def one_of(table: Collection[str], default: str, text: str, **options: Any) -> Any:
    """Declare a `str` key that names a row of `table`. Rows added later count too, and the help lists them all."""

    def check(name: str | None) -> str | None:
        if name is not None and name not in table:
            raise ValueError(f"Choose one of {', '.join(table)}")
        return name

    field = setting(default, text, **options)
    field.json_schema_extra["choices"] = lambda: list(table)
    field.metadata.append(AfterValidator(check))
    return field


def _redacted(value: object) -> object:
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    # A key with a rule holds its declared default only until it is resolved.
    rules: ClassVar[Mapping[str, Rule[Any, Any]]] = {}
    # In `--help`, stands over the keys that this very class declares.
    heading: ClassVar[str]

    @classmethod
    def heading_of(cls, key: str) -> str:
        origin = next(base for base in reversed(cls.__mro__) if key in getattr(base, "__pydantic_fields__", ()))
        return str(vars(origin).get("heading", "other settings"))

    @classmethod
    def with_default(cls, key: str, default: object) -> Any:
        """Declare a key again in a subclass, with another default."""
        old = cls.model_fields[key]
        field: Any = Field(default, description=old.description, json_schema_extra=old.json_schema_extra)
        field.metadata.extend(old.metadata)
        return field

    @classmethod
    def rule_text(cls, key: str) -> str | None:
        return cls.rules[key].text if key in cls.rules else cls.trait(key, "auto")

    @classmethod
    def trait(cls, key: str, name: str) -> Any:
        return typing.cast(dict[str, Any], cls.model_fields[key].json_schema_extra).get(name)

    @classmethod
    def spelling(cls, key: str) -> str:
        """The key as a user would give it."""
        return f"--{key.replace('_', '-')}" if cls.trait(key, "flag") is not None else key

    @classmethod
    def is_list(cls, key: str) -> bool:
        return typing.get_origin(cls.model_fields[key].annotation) is list

    @classmethod
    def from_text(cls, key: str, text: str) -> object:
        """The value in `--set KEY=VALUE`. Commas separate a list, and `null` unsets an optional key."""
        cls.check_key(key, "--set")
        if cls.is_list(key):
            return [item.strip() for item in text.strip("[]").split(",") if item.strip() and text != "null"]
        optional = types.NoneType in typing.get_args(cls.model_fields[key].annotation)
        return None if optional and text in ("null", "") else text

    @classmethod
    def check_key(cls, key: object, where: str) -> None:
        if key not in cls.model_fields:
            raise UserError(f"{where}: there is no key '{key}'. {suggestion(str(key), cls.model_fields)}")

    @classmethod
    def build(cls, values: Mapping[str, object]) -> Self:
        """Check the values. An adaptive key that is `auto` counts as not given."""
        for key in values:
            cls.check_key(key, "Settings")
        given = {
            key: value for key, value in values.items() if value not in ("auto", ["auto"]) or not cls.rule_text(key)
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            if not problem["loc"]:
                raise UserError(f"{reason}.") from None
            name, value = cls.spelling(str(problem["loc"][0])), _redacted(problem["input"])
            raise UserError(f"{name} cannot be {value!r}: {reason[0].lower()}{reason[1:]}.") from None

    def replace(self, **changes: object) -> Self:
        return self.build({**self.model_dump(exclude_unset=True), **changes})

    def shown(self) -> dict[str, Any]:
        """Every key, as it may be printed or stored: without the secrets of URLs."""
        return {key: _redacted(value) for key, value in {**self.model_dump(mode="json"), **self.defining()}.items()}

    def defining(self) -> dict[str, Any]:
        """The keys that define the result."""
        return {key: value for key, value in self.model_dump(mode="json").items() if not self.trait(key, "runtime")}


def differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{key}: was {before.get(key, 'absent')}, is now {now.get(key, 'absent')}"
        for key in {**before, **now}
        if before.get(key, ...) != now.get(key, ...)
    ]


def refuse_changes(what: object, changes: list[str], other_cure: str = "") -> None:
    if changes:
        shown = changes if len(changes) <= 20 else [*changes[:20], f"and {len(changes) - 20} more"]
        raise UserError(
            f"{what} was made with other inputs or settings:\n  " + "\n  ".join(shown) + "\n"
            f"Undo the change to resume, choose another --out, or add --overwrite to start again.{other_cure}"
        )
