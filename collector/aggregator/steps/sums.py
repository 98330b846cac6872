"""Keeps the times of any number of steps in bounded memory."""

import numpy as np

from gpucollect.collector.aggregator.arrays import median
from gpucollect.collector.aggregator.intervals import NO_SPANS, Spans, joined
from gpucollect.collector.step_report import BUCKET_BOUNDS_NS, StepBreakdown, StepPoint, Steps

MAX_LATEST = 1024
MAX_POINTS = 128
RECENT_STEPS = 20

_BINS_PER_E_FOLD = 200
_BINS = 44 * _BINS_PER_E_FOLD


class StepSums:
    """The median is exact while `latest` holds every step, and within 0.5% after that."""

    def __init__(self) -> None:
        self.restart(None)

    def restart(self, range_name: str | None) -> None:
        """Forgets steps that turned out not to be the job's. Without a name they are inferred."""
        self.range_name = range_name
        self.count = 0
        self.total_ns = 0
        self.latest = NO_SPANS
        self._bins = np.zeros(_BINS, np.int64)
        self._buckets = np.zeros(len(BUCKET_BOUNDS_NS) + 1, np.int64)
        self._points = np.zeros((MAX_POINTS, 3), np.int64)
        self._steps_per_point = 1
        self._parts_ns = [0, 0, 0, 0]
        self._broken_down = 0

    def add(self, steps: Spans) -> None:
        durations_ns = np.maximum(steps.ends - steps.starts, 1)
        if not len(durations_ns):
            return
        np.add.at(self._bins, (np.log(durations_ns) * _BINS_PER_E_FOLD).astype(np.intp), 1)
        np.add.at(self._buckets, np.searchsorted(BUCKET_BOUNDS_NS, durations_ns), 1)
        while self.count + len(durations_ns) > MAX_POINTS * self._steps_per_point:
            self._halve_points()
        indices = self.count + np.arange(len(durations_ns))
        points, places = np.divmod(indices, self._steps_per_point)
        self._points[points[places == 0], 0] = steps.starts[places == 0]
        np.add.at(self._points[:, 1], points, durations_ns)
        np.maximum.at(self._points[:, 2], points, durations_ns)
        self.count += len(durations_ns)
        self.total_ns += int(durations_ns.sum())
        self.latest = Spans(*(each[-MAX_LATEST:].copy() for each in joined([self.latest, steps])))

    def add_breakdown(self, count: int, parts_ns: tuple[int, int, int, int]) -> None:
        """The sums over `count` steps, in the order of `StepBreakdown`."""
        self._broken_down += count
        self._parts_ns = [old + new for old, new in zip(self._parts_ns, parts_ns, strict=True)]

    def last_ns(self) -> int:
        return int(self.latest.ends[-1] - self.latest.starts[-1]) if self.count else 0

    def snapshot(self, has_history: bool = True) -> Steps | None:
        if not self.count:
            return None
        durations_ns = self.latest.ends - self.latest.starts
        is_exact = self.count <= MAX_LATEST
        return Steps(
            self.count,
            self.total_ns,
            round(median(durations_ns)) if is_exact else self._binned_median_ns(),
            round(median(durations_ns[-RECENT_STEPS:])),
            self.range_name is None,
            self.range_name,
            tuple(self._buckets.cumsum()[:-1].tolist()),
            self._breakdown(),
            self._series() if has_history else (),
            self._latest_spans() if has_history else (),
        )

    def _latest_spans(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.latest.starts.tolist(), self.latest.ends.tolist(), strict=True))

    def _binned_median_ns(self) -> int:
        middle = self._bins.cumsum().searchsorted(self.count / 2)
        return round(float(np.exp((middle + 0.5) / _BINS_PER_E_FOLD)))

    def _breakdown(self) -> StepBreakdown | None:
        whole_ns = sum(self._parts_ns)
        if not whole_ns:
            return None
        mean_ns = self.total_ns // self.count
        compute, comm, memory = (mean_ns * each // whole_ns for each in self._parts_ns[:3])
        idle = mean_ns - compute - comm - memory
        return StepBreakdown(compute, comm, memory, idle, self._broken_down < self.count)

    def _series(self) -> tuple[StepPoint, ...]:
        firsts = range(0, self.count, self._steps_per_point)
        counts = (min(self._steps_per_point, self.count - first) for first in firsts)
        points = zip(counts, (self._points - (self._points[0, 0], 0, 0)).tolist(), strict=False)
        return tuple(StepPoint(start, n, total // n, most) for n, (start, total, most) in points)

    def _halve_points(self) -> None:
        first, second = self._points[0::2], self._points[1::2]
        longest_ns = np.maximum(first[:, 2], second[:, 2])
        merged = np.column_stack([first[:, 0], first[:, 1] + second[:, 1], longest_ns])
        self._points = np.concatenate([merged, np.zeros_like(merged)])
        self._steps_per_point *= 2
