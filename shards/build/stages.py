"""Running the stages of a build: all of them here, or one task of one stage for a cluster."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

from polyenc_core.console import log
from polyenc_core.errors import RunFailed, UserError, WriteError, as_transient, writing
from polyenc_core.fingerprints import fingerprint
from polyenc_core.lease import Lease
from polyenc_core.processes import usable_cores
from polyenc_core.retries import retrying
from polyenc_core.settings import differences, refuse_changes
from polyenc_core.storage import Json, remove, work_folder, write_json
from polyenc_core.urls import local_path, redact
from shards.build.bucket import build_bucket
from shards.build.destinations import destination
from shards.build.merge import merge
from shards.build.overlap import ExcludedTexts
from shards.build.plan import Input, Plan, changes_between, identify, planned_inputs, survey
from shards.build.pool import limit_tokenizer_threads, on_all_cores
from shards.build.scatter import megabytes, scatter_part
from shards.build.vocabulary import sample_from_buckets
from shards.build.workspace import Workspace, missing_part
from shards.config import ShardConfig
from shards.shard_set import ShardSet
from shards.tokenizer import TextTokenizer

STAGES = ("plan", "scatter", "tokenizer", "build", "merge")
ARRAY_STAGES = ("scatter", "build")
# After bad input, intermediate files smaller than this are not worth keeping.
WORTH_KEEPING_BYTES = 100e6
# In the work folder once the set is about to be published, so that a later run knows that the rest is left over.
_MERGED = "merged"


class Build:
    def __init__(
        self,
        names: Sequence[str],
        out: str | Path,
        config: ShardConfig,
        overwrite: bool,
        read_test_file: Callable[[str], Iterable[str]] | None = None,
    ) -> None:
        """`read_test_file` gives the texts of a file that `config.exclude` names."""
        self._read_test_file = read_test_file
        self._destination = destination(out)
        self._destination.check()
        self._names, self._config, self._overwrite = names, config, overwrite
        self.location, self._out, path = self._destination.location, redact(str(out)), self._destination.path
        self._home = work_folder(path)
        self._plan_file = self._home / "plan.json"
        self._lease = partial(Lease, self._home, guards=path)
        # A separate folder, so that nothing else in --tmp-dir is ever removed.
        self._scratch_name = f"polyenc-shard-{fingerprint(str(path.resolve()))[:12]}"
        # Where the intermediate files go.
        self.scratch = local_path(config.tmp_dir).absolute() / self._scratch_name if config.tmp_dir else self._home

    def check(self) -> None:
        """Find the mistakes that show before any work is done. Nothing is written."""
        self._is_finished(survey(self._names, self._config), self._settings())

    def run(self, stage: str | None = None, task: int = 0, tasks: int = 1) -> None:
        """All stages, or one. Task `task` of `tasks` takes every `tasks`-th piece of an array stage."""
        limit_tokenizer_threads(self._config.workers or usable_cores())
        workspace = retrying(self._plan if stage in (None, "plan") else self._planned)
        if workspace is None:
            log(f"{self._out} is already finished.")
            if (self._home / _MERGED).exists():
                with self._lease():
                    self._clean_up()
            return
        if stage in (None, "plan"):
            self._destination.try_writing()
        with writing(self._home):
            self._home.mkdir(parents=True, exist_ok=True)
        with nullcontext() if stage in ARRAY_STAGES else self._lease(), writing(self.scratch):
            try:
                self._run_stages(workspace, [stage] if stage else STAGES, task, tasks)
            except UserError as error:
                is_bad_input = not isinstance(error, WriteError | RunFailed) and as_transient(error) is None
                if stage is None and is_bad_input and not self._worth_keeping():
                    self._clean_up()
                raise

    def _worth_keeping(self) -> bool:
        if (self._home / _MERGED).exists():  # The inputs were good, and the destination has refused.
            return True
        return sum(path.stat().st_size for path in self.scratch.rglob("*") if path.is_file()) >= WORTH_KEEPING_BYTES

    def _run_stages(self, workspace: Workspace, stages: Sequence[str], task: int, tasks: int) -> None:
        plan = workspace.plan
        if "plan" in stages:
            retrying(partial(self._store, workspace))
        if "scatter" in stages:
            parts = [part for part in list(plan.parts)[task::tasks] if not workspace.part_file(part, "json").exists()]
            on_all_cores("MB of inputs read", scatter_part, workspace, parts, lambda part: megabytes(plan.parts[part]))
        if {"tokenizer", "build"} & set(stages):
            for part in plan.parts:
                workspace.part_report(part)
        if "tokenizer" in stages and not workspace.tokenizer.exists():
            log("Training a tokenizer.")
            size, cased = self._config.vocab_size, self._config.cased
            workspace.save_tokenizer(retrying(lambda: TextTokenizer.train(sample_from_buckets(workspace), size, cased)))
        if "build" in stages:
            if not workspace.tokenizer.exists():
                raise missing_part("there is no tokenizer yet", "tokenizer")
            buckets = [b for b in plan.buckets[task::tasks] if not workspace.bucket_file(b, "json").exists()]
            on_all_cores("Tokenizing buckets", build_bucket, workspace, buckets)
        if "merge" in stages:
            folder = self._home / f"new-{plan.name}"
            retrying(partial(merge, workspace, folder))
            (self._home / _MERGED).touch()
            self._destination.publish(folder, workspace.built)
            self._clean_up()

    @cached_property
    def _borrowed(self) -> TextTokenizer | None:
        if self._config.tokenizer is None:
            return None
        tokenizer = TextTokenizer.open(Path(self._config.tokenizer))
        if tokenizer.mask_id is None or not tokenizer.special_tokens:
            raise UserError(f"{self._config.tokenizer} has no mask token, which MLM needs. Use a BERT-like tokenizer.")
        return tokenizer

    @cached_property
    def _excluded(self) -> ExcludedTexts | None:
        if not self._config.exclude:
            return None
        assert self._read_test_file
        return ExcludedTexts({name: self._read_test_file(name) for name in self._config.exclude}, self._config)

    def _defining(self) -> Json:
        """Without --exclude there is no such key, as in the sets of earlier releases."""
        return self._config.defining() | ({"exclude": self._excluded.fingerprint} if self._excluded else {})

    def _settings(self) -> Json:
        return {**self._defining(), "tokenizer": self._borrowed and self._borrowed.fingerprint}

    def _is_finished(self, surveyed: list[Input], settings: Json) -> bool:
        """A finished set of other inputs or settings is refused."""
        if self._overwrite or not self._destination.is_finished():
            return False
        finished = ShardSet(self.location)
        if finished.manifest["settings"].get("tokenizer"):  # A stored fingerprint may leave out added tokens.
            finished.manifest["settings"]["tokenizer"] = finished.tokenizer.fingerprint
        plan = Plan(identify(surveyed, finished.manifest["inputs"], self._destination.finished_at()), settings)
        refuse_changes(self._out, changes_between(finished.manifest, plan.description))
        finished.check_present()
        return True

    def _plan(self) -> Workspace | None:
        settings, surveyed = self._settings(), survey(self._names, self._config)
        if self._is_finished(surveyed, settings):
            return None
        stored, stored_at = [], 0.0
        with suppress(FileNotFoundError, ValueError):
            stored, stored_at = json.loads(self._plan_file.read_bytes())["inputs"], self._plan_file.stat().st_mtime
        plan = Plan(identify(surveyed, stored, stored_at), settings)
        return Workspace(self.scratch, plan, self._config, self._excluded)

    def _planned(self) -> Workspace | None:
        """Later stages trust the stored plan, so that a thousand tasks do not each look at every input."""
        if not self._plan_file.exists():
            if self._destination.is_finished():
                return None
            raise missing_part(f"{self._out} has no plan yet", "plan")
        stored = json.loads(self._plan_file.read_bytes())
        plan = Plan(planned_inputs(stored["inputs"], self._names), stored["settings"])
        self.scratch = self._planned_scratch() or self._home
        if not self.scratch.is_dir():
            raise UserError(
                f"{self.scratch} is not here, where --stage plan made it. In a staged build, "
                "every task must see --tmp-dir."
            )
        if changes := differences(plan.settings, {**self._defining(), "tokenizer": plan.settings["tokenizer"]}):
            raise UserError(f"Every stage needs the settings that --stage plan had: {'; '.join(changes)}.")
        return Workspace(self.scratch, plan, self._config, self._excluded)

    def _planned_scratch(self) -> Path | None:
        """The folder in --tmp-dir that the stored plan uses, if it uses one."""
        with suppress(FileNotFoundError, ValueError):
            folder = Path(json.loads(self._plan_file.read_bytes())["scratch"])
            return folder if folder.name == self._scratch_name else None
        return None

    def _store(self, workspace: Workspace) -> None:
        """Write the plan, and drop what an earlier plan left that this one cannot use."""
        workspace.scattered.mkdir(parents=True, exist_ok=True)
        workspace.built.mkdir(exist_ok=True)
        stale = [path for path in workspace.scattered.iterdir() if path.stem not in workspace.plan.parts]
        stale += [path for path in self.scratch.glob("built-*") if path != workspace.built]
        stale += [path for path in self._home.glob("new*") if path.name != f"new-{workspace.plan.name}"]
        stale += [*workspace.built.glob(".*.partial"), self._home / _MERGED]
        if (earlier := self._planned_scratch()) and earlier.resolve() != self.scratch.resolve():
            stale.append(earlier)
        for path in stale:
            remove(path)
        if self._borrowed is not None and not workspace.tokenizer.exists():
            workspace.save_tokenizer(self._borrowed)
        inputs, settings = [item.to_json() for item in workspace.plan.inputs], workspace.plan.settings
        write_json(self._plan_file, {"inputs": inputs, "settings": settings, "scratch": str(self.scratch)})

    def _clean_up(self) -> None:
        for folder in filter(None, (self._planned_scratch(), self.scratch, self._home)):
            shutil.rmtree(folder, ignore_errors=True)
