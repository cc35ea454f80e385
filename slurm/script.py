"""Filling in the batch script. Whatever a user typed stays text, both for the shell and for sbatch."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.processes import polyenc_command
from polyenc_core.urls import redact
from slurm.site import Site, option_name
from slurm.work import TRAINING, Work

TEMPLATE = Path(__file__).with_name("job.sbatch")
# Once one rank has ended, the others get this long to follow.
STRAGGLER_SECONDS = 60
_DEPENDENCY = re.compile(r"^#SBATCH --(dependency|kill-on-invalid-dep)=.*\n", re.MULTILINE)


def quote(word: str | Path) -> str:
    """One shell word, on one line."""
    if str(word).isprintable():
        return shlex.quote(str(word))
    if "\0" in str(word):
        raise UserError(f"{word!r} holds a NUL character, which no command can take. Remove it.")
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"


def join(words: Sequence[str]) -> str:
    return " ".join(map(quote, words))


def _directive(option: str) -> str:
    """sbatch reads these lines itself. It knows quotes and backslashes, but has no spelling for a line break."""
    name, equals, value = option.partition("=")
    if not value.isprintable():
        raise UserError(f"sbatch cannot take a line break or control character in {name}={value!r}. Choose another.")
    if not re.fullmatch(r"[\w%+,./:=@-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def log_pattern(folder: Path, array: bool) -> str:
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write a log under {folder}, whose path has a backslash. Choose another.")
    return str(Path(str(folder).replace("%", "%%")) / ("%A_%a.log" if array else "%j.log"))


def dependency(jobs: Sequence[str]) -> list[str]:
    # Otherwise a job whose predecessor has failed stays in the queue for ever.
    return [f"--dependency=afterok:{':'.join(jobs)}", "--kill-on-invalid-dep=yes"] if jobs else []


def without_dependency(text: str) -> str:
    return _DEPENDENCY.sub("", text)


@dataclass(frozen=True)
class Script:
    work: Work
    site: Site
    # The words of the `polyenc submit` that resumes this work.
    again: list[str]
    stage: str | None = None
    array: int | None = None
    # Where Slurm writes the log, if not in the work's folder.
    log_folder: Path | None = None

    @property
    def has_secrets(self) -> bool:
        """Whether a URL in the command may grant access, so that only its owner should read the script."""
        return any(redact(word) != word for word in self.again)

    def options(self, after: Sequence[str] = ()) -> list[str]:
        site, work = self.site, self.work
        values = {
            "job-name": f"{work.name}-{self.stage}" if self.stage else work.name,
            "nodes": site.nodes,
            # One is the default, and spelling it out would hold a range of nodes at its lower end.
            "ntasks-per-node": site.tasks_per_node if site.tasks_per_node > 1 or "-" not in site.nodes else None,
            # Not --gpus-per-task, which hides a node's other GPUs from NCCL.
            "gpus-per-node": site.gpus and site.gpus_per_node,
            "cpus-per-task": site.task_cpus,
            **{name: getattr(site, name) for name in ("mem", "time", "partition", "account", "qos", "constraint")},
            "array": self.array and f"0-{self.array - 1}",
            "output": log_pattern(self.log_folder or work.logs, bool(self.array)),
            "open-mode": "append",
            # A command that cannot resume later is better left to use all of its time.
            "signal": work.saved and f"B:USR1@{site.warning}",
        }
        given = set(map(option_name, site.sbatch))
        options = [f"--{name}={value}" for name, value in values.items() if value and name not in given]
        return [*options, *([] if "no-requeue" in given else ["--requeue"]), *dependency(after), *site.sbatch]

    def _command(self) -> str:
        python, *words = polyenc_command([self.work.command])
        task = f' --task "$SLURM_ARRAY_TASK_ID/{self.array}"' if self.array else ""
        stage = f" --stage {self.stage}{task}" if self.stage else ""
        start = join([*(shlex.split(self.site.python) if self.site.python else [python]), *words])
        return f"{start}{stage} {join(self.work.argv[1:])}".rstrip()

    def _srun_options(self) -> list[str]:
        # Killing at the first bad exit would hide the ranks' own code, 75 or 2, behind that of the kill.
        return ["--kill-on-bad-exit=0", f"--wait={STRAGGLER_SECONDS}", *self.site.srun]

    def text(self, after: Sequence[str] = ()) -> str:
        work, site = self.work, self.site
        exports = [f"export {name}={quote(value)}" for name, value in site.variables.items()]
        values = {
            "directives": "\n".join(map(_directive, self.options(after))),
            "patience": str(max(1, site.warning * 4 // 5)),
            "folder": quote(Path.cwd()),
            "logs": quote(work.logs),
            "setup": "\n".join([*site.setup, *exports]),
            "progress": f"{quote(work.saved[0])}/{work.saved[1]}" if work.saved else "nothing",
            "must_confirm": "yes" if work.command in TRAINING else "no",
            "umask": "077" if self.has_secrets else '"$(umask)"',
            "submit_again": quote(f"cd {quote(Path.cwd())} && {join([redact(word) for word in self.again])}"),
            "srun_options": join(self._srun_options()),
            "command": self._command(),
        }
        return re.sub(r"@(\w+)@", lambda match: values[match[1]], TEMPLATE.read_text(encoding="utf-8"))

    def check(self) -> None:
        """Set-up lines are the only shell that a user writes."""
        self.text()
        if self.site.setup:
            setup = os.fsencode("\n".join(self.site.setup))
            ended = subprocess.run(["bash", "-n"], input=setup, capture_output=True, check=False)
            if ended.returncode or ended.stderr:
                line = re.search(r"line \d+", os.fsdecode(ended.stderr))
                raise UserError(
                    f"The setup lines are not valid shell: bash stops at {line[0] if line else 'them'}. Fix that."
                )


def submitter(scripts: Sequence[Script], after: Sequence[str]) -> str:
    """A shell script that submits several scripts. A stage waits for the one before it."""
    lines = ["#!/bin/bash", "# Written by `polyenc submit`. Run it with bash to submit every job.", "set -e"]
    for number, script in enumerate(scripts):
        waits = " " + " ".join(dependency(['"${job%%;*}"'])) if number and script.stage else ""
        lines += ["", f"script() {{ cat <<'END_OF_SCRIPT'\n{script.text(() if waits else after)}END_OF_SCRIPT\n}}"]
        lines += [f"job=$(script | sbatch --parsable{waits})"]
        if not script.stage or script is scripts[-1]:
            lines += ['echo "${job%%;*}"']
    return "\n".join([*lines, ""])
