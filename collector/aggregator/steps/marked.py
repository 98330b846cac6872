"""Reads steps from the ranges that a job puts around them."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gpucollect.collector.aggregator.arrays import groups, selected
from gpucollect.collector.aggregator.intervals import Spans
from gpucollect.collector.records import Rows

_NUMBER = re.compile(r"[\s_#:=/-]*[(\[]?\d+(?:/\d+)?[)\]]?$")
# By falling trust: a bare `step` may be the optimizer's or the scheduler's.
_NAMES = tuple(
    re.compile(rf"(?i)(?:.*:)?{pattern}")
    for pattern in (
        "ProfilerStep",
        r"(?:train|training|global)[ _.-]?(?:step|iter|iteration)",
        "(?:iter|iteration)",
        "step",
    )
)
_MAX_NAME_LENGTH = 128
_NEGLIGIBLE_GAP = 0.01
_STUB = 0.02


@lru_cache(maxsize=4096)
def step_name(text: str) -> tuple[int, str] | None:
    """Its place in the order of trust, and the name without the step's number."""
    name = _NUMBER.sub("", text)
    return next(((place, name) for place, each in enumerate(_NAMES) if each.fullmatch(name)), None)


class MarkedSteps:
    """A step runs from the end of one range to the end of the next, so loading data is in it."""

    def __init__(self) -> None:
        self._chosen: tuple[int, str] | None = None
        self._rows: list[Rows] = []
        self._end_ns = 0
        self._follows_on = False
        self._last_ns = 0

    @property
    def name(self) -> str | None:
        return self._chosen[1] if self._chosen else None

    def add(self, rows: Rows, names: Mapping[int, str]) -> None:
        closed = selected(rows, rows["is_open"] == 0)
        found = (
            (step_name(names.get(name_id, "")[:_MAX_NAME_LENGTH]), where)
            for (name_id,), where in groups(closed["name"])
        )
        steps = [(name, where) for name, where in found if name]
        if not steps:
            return
        best = min(name for name, _ in steps)
        if self._chosen is None or best[0] < self._chosen[0]:
            self._chosen, self._rows, self._end_ns, self._follows_on = best, [], 0, False
        self._rows += [closed.take(where) for name, where in steps if name == self._chosen]

    def take(self, is_last: bool) -> Spans:
        """The steps that have ended since the last call."""
        starts, ends = self._outermost()
        if not len(starts):
            return Spans(starts, ends)
        previous = np.append(self._end_ns if self._follows_on else starts[0], ends[:-1])
        is_apart = starts - previous > (ends - starts) * _NEGLIGIBLE_GAP
        starts = np.where(is_apart, previous, starts)
        before_ns, self._last_ns = np.append(self._last_ns, ends - starts)[-2:].tolist()
        self._end_ns, self._follows_on = int(ends[-1]), True
        # A profiler that stops just after a step leaves the stub of another.
        if is_last and self._last_ns < before_ns * _STUB:
            return Spans(starts[:-1], ends[:-1])
        return Spans(starts, ends)

    def interrupt(self) -> None:
        """Ranges may be missing before the next one."""
        self._follows_on = False

    def _outermost(self) -> Spans:
        """Threads that mark the same step, and ranges inside their like, count once."""
        parts, self._rows = self._rows, []
        starts = np.concatenate([np.empty(0, np.int64), *(each["start_ns"] for each in parts)])
        ends = np.concatenate([np.empty(0, np.int64), *(each["end_ns"] for each in parts)])
        order = np.lexsort((-ends, starts))
        starts, ends = starts[order], ends[order]
        reached = np.maximum.accumulate(np.append(self._end_ns, ends))[:-1]
        is_new = starts + (ends - starts) // 2 > reached
        if len(starts) and not is_new.any():
            # One wild timestamp must not hide every later step.
            self._end_ns, self._follows_on = int(ends.max()), False
        return Spans(starts[is_new], ends[is_new])
