"""`--profile-steps`: a `torch.profiler` trace of a few steps."""

from pathlib import Path

from torch.profiler import ProfilerAction, profile

from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import replacing

# A start's first steps allocate memory and compile, and are unlike the rest.
_UNTYPICAL_STEPS = 3


class Profiler:
    def __init__(self, folder: Path, count: int | None, steps_left: range) -> None:
        """`steps_left` are counted from 0. Without a `count`, it does nothing."""
        self._folder, count = folder, count or 0
        self._steps = steps_left[min(_UNTYPICAL_STEPS, max(0, len(steps_left) - count)) :][:count]
        self._profile: profile | None = None
        self._steps_done = 0

    def between_steps(self, steps_done: int) -> None:
        self._steps_done = steps_done
        if steps_done not in self._steps:
            self.close()
        elif self._profile is None:
            # It traces each device that this torch can. Only a schedule makes it mark the steps.
            self._profile = profile(schedule=lambda _: ProfilerAction.RECORD)
            self._profile.step_num = steps_done + 1
            self._profile.start()
        else:
            self._profile.step()

    def close(self) -> None:
        recorded, self._profile = self._profile, None
        if recorded is None:
            return
        path = self._folder / f"steps-{self._steps.start + 1}-{self._steps_done}.pt.trace.json"
        try:
            recorded.stop()
            if self._steps_done > self._steps.start:
                self._folder.mkdir(exist_ok=True)
                with replacing(path) as tmp_path:
                    recorded.export_chrome_trace(str(tmp_path))
                log(f"The profiler's trace is in {path}. Perfetto and chrome://tracing open it.")
        except (OSError, RuntimeError, UserError) as error:
            warn(f"The profiler's trace is lost ({first_line(error)}).")
