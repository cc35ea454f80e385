"""What a job needs to know about the command that it runs."""

import re
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.errors import UserError
from slurm.site import Site, option_name

SHARED_LOGS = "slurm-logs"
TRAINING = ("pretrain", "finetune")
_WITH_RANKS = (*TRAINING, "evaluate", "doctor")
_WITH_ONE_GPU = ("index", "mine", "rank", "serve", "demo")


def log_folders(out: Path) -> tuple[Path, Path]:
    """For a run, and for anything else: that appears whole by a rename, so its logs cannot be inside it."""
    out = out.resolve()
    return out / "slurm", out.parent / f"{out.name}.slurm"


def is_log_folder(folder: Path) -> bool:
    return folder.name in ("slurm", SHARED_LOGS) or folder.suffix == ".slurm"


@dataclass(frozen=True)
class Work:
    argv: list[str]
    out: Path | None
    # The intermediate files of a shard set.
    scratch: Path | None = None

    @property
    def command(self) -> str:
        return self.argv[0]

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]+", "_", f"{self.command}-{self.out.resolve().name}" if self.out else self.command)[:60]

    @property
    def uses_gpus(self) -> bool:
        return self.command in (*_WITH_RANKS, *_WITH_ONE_GPU)

    @property
    def logs(self) -> Path:
        if self.out is None:
            return Path.cwd() / SHARED_LOGS
        inside, beside = log_folders(self.out)
        return inside if self.command in TRAINING else beside

    @property
    def saved(self) -> tuple[Path, str] | None:
        """A folder, and a pattern whose matches change whenever work is saved. None if the command cannot resume."""
        if self.out and self.command in TRAINING:
            return self.out.resolve(), "checkpoints/step-*"
        return (self.scratch, "*/{,*/}*.json") if self.scratch else None

    def fit(self, site: Site, flags: set[str]) -> Site:
        """Drop what the profile offers and this command cannot use. The same in a flag is a mistake."""
        if self.command == "rank" and "input" not in map(option_name, site.srun):
            raise UserError("rank reads its contexts from standard input. Give it a file: --srun input=FILE")
        if self.command in _WITH_RANKS:
            return site
        most = int(self.command in _WITH_ONE_GPU)
        if "nodes" in flags and site.node_range != (1, 1):
            cure = "--array N spreads it over several jobs" if self.command == "shard" else "Leave out --nodes"
            raise UserError(f"{self.command} runs as one task, on one node. {cure}.")
        if "gpus_per_node" in flags and site.gpus > most:
            raise UserError(f"{self.command} uses {'one' if most else 'no'} GPU. Lower --gpus-per-node to {most}.")
        one_gpu = re.sub(r"[0-9]+$", "1", site.gpus_per_node)
        return site.replace(nodes="1", gpus_per_node=one_gpu if most and site.gpus else "0")
