# mypy: disable-error-code="assignment"
"""Each function's arguments: its command's settings class, with the command's own flags and wider types for inputs.

These classes are never instantiated. They give signatures and help, so a new key is a keyword at once.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, cast

from pydantic import ConfigDict, Field

from finetune.config import FinetuneConfig
from finetune.data.examples import RowOptions, TaskOptions
from polyenc.flags import help_of
from polyenc_core.errors import suggestion
from polyenc_core.settings import Settings
from pretrain.config import PretrainConfig
from shards.config import ShardConfig

if TYPE_CHECKING:
    from finetune.search.ranker import Ranker

Location = str | PathLike[str]
# A file, folder or glob; or rows, such as a list of dicts, a pandas frame or a `datasets` object.
Data = Location | Iterable[Any]
Columns = str | Mapping[str, str | int]
Keywords = ParamSpec("Keywords")
Returned = TypeVar("Returned")
Given = dict[str, Any]


class _Common(Settings):
    model_config = ConfigDict(defer_build=True)

    overwrite: bool = Field(default=False, description="Replace what polyenc wrote there before.")
    verbose: bool = Field(default=False, description="Show other libraries' messages, and tracebacks.")


class _Training(_Common):
    recipe: Location | None = Field(default=None, kw_only=False, description="A shipped recipe's name, or a YAML file.")
    out: Location = Field(description="The run's folder. The same call resumes it.")
    from_run: Location | None = Field(default=None, description="Branch from a checkpoint of this run.")
    from_step: int | None = Field(default=None, description="That checkpoint's step. Default: the newest.")


class ShardArguments(_Common, ShardConfig):
    inputs: Data = Field(kw_only=False, description="A path or rows, or a list of several.")
    out: Location = Field(description="The shard set's folder, or a URL such as s3://bucket/name.")
    tokenizer: Location | None = None
    tmp_dir: Location | None = None
    columns: Columns | None = None


class PretrainArguments(_Training, PretrainConfig):
    data: Location | Sequence[Location] = ()
    init: Location | None = None
    valid: Location | Sequence[Location] = ()
    probe: Data | None = None
    ds_config: Location | None = None
    cache_dir: Location | None = None


class FinetuneArguments(_Training, FinetuneConfig):
    train: Data | None = None
    valid: Data | None = None
    candidates: Data | None = None
    answers: Location | None = None
    init: "Location | Ranker | None" = None
    ds_config: Location | None = None
    columns: Columns | None = None


class EvaluateArguments(_Common, TaskOptions):
    model: "Location | Ranker" = Field(kw_only=False, description="A Ranker, a run, a folder or a Hub id.")
    data: Data | None = Field(default=None, kw_only=False, description="Default: the run's own validation set.")
    precision: Literal["auto", "fp32"] = Field(default="auto", description="auto is fp16 on a GPU, and fp32 on a CPU.")
    context_prompt: str | None = Field(default=None, description="Replaces that of a model that is not fine-tuned.")
    candidate_prompt: str | None = Field(default=None, description="Likewise.")
    rerank: Location | None = Field(default=None, description='This model reorders the best results, under "reranked".')
    rerank_top: int = Field(default=50, description="How many it reorders.")
    rankings: Location | None = Field(default=None, description="Write each example's ranking here, as JSON Lines.")
    mistakes: Location | None = Field(default=None, description="Write the wrong answers here: .xlsx, .csv or .tsv.")
    nproc: int = Field(default=1, description="Ranks to start on this machine.")
    candidates: Data | None = None
    answers: Location | None = None
    columns: Columns | None = None


class CandidateArguments(RowOptions):
    model_config = ConfigDict(defer_build=True)

    candidates: Data = Field(kw_only=False, description="A path or rows.")
    columns: Columns | None = None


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
