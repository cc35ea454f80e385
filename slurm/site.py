"""What a job asks of the cluster: flags, over a site profile."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationInfo, field_validator

from polyenc_core.errors import UserError
from polyenc_core.settings import Settings, setting
from shards.text.files.yaml_files import read_mapping

PROFILE_VARIABLE = "POLYENC_SLURM_PROFILE"
LONGEST_WARNING_SECONDS = 300
GPU_TASK_CPUS = 4

_COUNT = r"[1-9][0-9]*"
_SPELLINGS = {
    "nodes": (rf"{_COUNT}(-{_COUNT})?", "a number such as 4, or a range such as 2-4"),
    "gpus_per_node": (rf"0|([\w.-]+:)?{_COUNT}", "a number such as 8, or a type and a number such as a100:8"),
    "time": (r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", "minutes, HOURS:MM:SS or DAYS-HOURS"),
    "mem": (r"[0-9]+[KMGTkmgt]?", "a size such as 64G"),
}
# The script relies on its own values for these. Each maps to the flag that sets it, if one does.
_RESERVED = {
    **dict.fromkeys(("ntasks", "ntasks-per-node", "gpus", "gpus-per-task", "ntasks-per-gpu"), "--gpus-per-node"),
    **{name: f"--{name}" for name in ("nodes", "gpus-per-node", "cpus-per-task")},
}
_RESERVED_BY_SBATCH = {
    **_RESERVED,
    **{name: f"--{name}" for name in ("time", "partition", "account", "qos", "constraint", "mem", "array")},
    **dict.fromkeys(("output", "error", "open-mode", "chdir", "wrap", "wait", "test-only", "clusters")),
    "dependency": "--after",
    "signal": "--set warning_seconds=N",
}


def option_name(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


class Site(Settings):
    heading = "the job"

    nodes: str = setting("1", "Nodes, or a range such as 2-4.", flag="N")
    gpus_per_node: str = setting("0", "GPUs on each node, each with one rank: 8, or a100:8.", flag="N")
    time: str | None = setting(None, "The time limit of each start: minutes, HOURS:MM:SS or DAYS-HOURS.", flag="T")
    partition: str | None = setting(None, "Slurm's partition.", flag="NAME")
    account: str | None = setting(None, "The account to charge.", flag="NAME")
    qos: str | None = setting(None, "Slurm's quality of service.", flag="NAME")
    constraint: str | None = setting(None, "Features that the nodes must have.", flag="LIST")
    cpus_per_task: int | None = setting(None, "CPUs for each task. Default: 4 with a GPU, or else 1.", flag="N", ge=1)
    mem: str | None = setting(None, "Memory on each node, such as 64G.", flag="SIZE")
    setup: list[str] = setting([], "A line of shell to run first, such as 'module load cuda'.", flag="LINE")
    env: list[str] = setting([], "An environment variable for the job.", flag="NAME=VALUE")
    sbatch: list[str] = setting([], "A further long option for sbatch, such as mail-type=END.", flag="OPTION")
    srun: list[str] = setting([], "A further long option for srun, such as container-image=FILE.", flag="OPTION")
    python: str | None = setting(None, "The command that starts Python on the nodes. Default: this interpreter.")
    warning_seconds: int | None = setting(
        None,
        f"How long before the time limit to save. Default: {LONGEST_WARNING_SECONDS}, or a quarter of --time if less.",
        ge=1,
        le=65_535,
    )

    @field_validator(*_SPELLINGS)
    @classmethod
    def _is_spelt_right(cls, value: str | None, info: ValidationInfo) -> str | None:
        pattern, wanted = _SPELLINGS[str(info.field_name)]
        if value is not None and not re.fullmatch(pattern, value):
            raise ValueError(f"give {wanted}")
        return value

    @field_validator("nodes")
    @classmethod
    def _range_rises(cls, nodes: str) -> str:
        if int(nodes.split("-")[0]) > int(nodes.split("-")[-1]):
            raise ValueError("put the smaller number first")
        return nodes

    @field_validator("env")
    @classmethod
    def _are_assignments(cls, assignments: list[str]) -> list[str]:
        if not all(re.match(r"[A-Za-z_][A-Za-z0-9_]*=", assignment) for assignment in assignments):
            raise ValueError("write each as NAME=VALUE")
        return assignments

    @field_validator("sbatch", "srun")
    @classmethod
    def _are_free_options(cls, options: list[str], info: ValidationInfo) -> list[str]:
        reserved: Mapping[str, str | None] = _RESERVED_BY_SBATCH if info.field_name == "sbatch" else _RESERVED
        for option in options:
            if not re.match(r"(--)?[a-z][a-z0-9_-]+(=|\Z)", option):
                raise ValueError("write each as one long option, NAME or NAME=VALUE")
            name = "gpus-per-node" if re.match(r"(--)?gres=(.*,)?gpu\b", option) else option_name(option)
            if name in reserved:
                cure = f"Use {reserved[name]}" if reserved[name] else "Leave it out"
                raise ValueError(f"the script depends on its own --{option_name(option)}. {cure}")
        return [f"--{option.removeprefix('--')}" for option in options]

    @field_validator("python")
    @classmethod
    def _is_a_command(cls, command: str | None) -> str | None:
        if command is not None and not shlex.split(command):
            raise ValueError("give a command, such as /opt/venv/bin/python")
        return command

    @classmethod
    def load(cls, profile: Path | None, flags: Mapping[str, Any], uses_gpus: bool = True) -> Self:
        """A flag replaces the profile's value, or adds to its list. A job without GPUs takes the `cpu` section too."""
        profile = profile or (Path(os.environ[PROFILE_VARIABLE]) if os.environ.get(PROFILE_VARIABLE) else None)
        below, on_cpus = cls._read(profile) if profile else ({}, {})
        if not uses_gpus or str({**below, **flags}.get("gpus_per_node", 0)) == "0":
            below = on_cpus
        added = {key: [*below.get(key, []), *value] for key, value in flags.items() if cls.is_list(key)}
        site = cls.build({**below, **flags, **added})
        if site.limit_seconds and site.warning * 2 > site.limit_seconds:
            raise UserError(
                f"A warning {site.warning} s before the limit leaves too little of --time {site.time} to work in. "
                "Raise --time, or lower warning_seconds."
            )
        return site

    @classmethod
    def _read(cls, profile: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values for jobs with GPUs, and for those without."""
        if not profile.is_file():
            raise UserError(f"The site profile {profile} is no file. Check --profile and ${PROFILE_VARIABLE}.")
        values = read_mapping(profile)
        if not isinstance(section := values.pop("cpu", None) or {}, dict):
            raise UserError(f"{profile}: cpu is a section. Put its lines of `key: value` below it, indented.")
        section = {str(key).replace("-", "_"): value for key, value in section.items()}
        if "gpus_per_node" in section:
            raise UserError(f"{profile}: the cpu section is for jobs without GPUs. Take gpus_per_node out of it.")
        return cls._checked(values, str(profile)), cls._checked(values | section, f"{profile}, section cpu")

    @classmethod
    def _checked(cls, given: Mapping[str, Any], where: str) -> dict[str, Any]:
        for key in given:
            cls.check_key(key, where)
        values = {key: value for key, value in given.items() if value is not None}
        for key, value in values.items():
            if key == "env" and isinstance(value, dict):
                values[key] = [f"{name}={'' if text is None else text}" for name, text in value.items()]
            elif cls.is_list(key) and isinstance(value, str):
                values[key] = [value]
        try:
            cls.build(values)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        return values

    @property
    def node_range(self) -> tuple[int, int]:
        return int(self.nodes.split("-")[0]), int(self.nodes.split("-")[-1])

    @property
    def gpus(self) -> int:
        return int(self.gpus_per_node.rpartition(":")[2])

    @property
    def tasks_per_node(self) -> int:
        return max(1, self.gpus)

    @property
    def task_cpus(self) -> int:
        return self.cpus_per_task or (GPU_TASK_CPUS if self.gpus else 1)

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (assignment.partition("=") for assignment in self.env)}

    @property
    def limit_seconds(self) -> int:
        """0 where there is no limit, or where it is the partition's."""
        days, _, clock = (self.time or "0").rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
        return -(-seconds // 60) * 60  # Slurm rounds up to a minute.

    @property
    def warning(self) -> int:
        return self.warning_seconds or min(LONGEST_WARNING_SECONDS, self.limit_seconds // 4 or LONGEST_WARNING_SECONDS)
