"""The range view: the capped names of a run's NVTX ranges, and sums under those names."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import sums_by_id
from gpucollect.collector.records import MAX_TABLE_ID, Int64s, Rows
from gpucollect.collector.report import RangeSum

MAX_RANGE_NAMES = 128
MAX_RANGE_NAME_LENGTH = 128
OTHER_RANGES = "(other)"


class RangeNames:
    """The first names to come get a label each, and keep it, so that no counter ever falls."""

    def __init__(self) -> None:
        self._texts = [OTHER_RANGES]
        self._labels = {OTHER_RANGES: 0}

    def labels_of(self, rows: Rows, names: Mapping[int, str]) -> Int64s:
        ids = np.minimum(rows["name"], MAX_TABLE_ID + 1)
        present = np.bincount(ids).nonzero()[0]
        labels = np.zeros(present[-1] + 1, np.int64)
        labels[present] = [self._label(names.get(each)) for each in present.tolist()]
        found: Int64s = labels[ids]
        return found

    def sums(
        self, labels: NDArray[Any], durations_ns: Int64s, counts: Int64s | None = None
    ) -> Iterator[tuple[str, int, int]]:
        """Each name, with a count and a time. Without `counts`, an entry counts once."""
        present, totals, times_ns = sums_by_id(labels, durations_ns)
        if counts is not None:
            totals = sums_by_id(labels, counts)[2]
        names = [self._texts[label] for label in present.tolist()]
        return zip(names, totals.tolist(), times_ns.tolist(), strict=True)

    def _label(self, name: str | None) -> int:
        name = name[:MAX_RANGE_NAME_LENGTH] if name else OTHER_RANGES
        if name not in self._labels and len(self._texts) <= MAX_RANGE_NAMES:
            self._labels[name] = len(self._texts)
            self._texts.append(name)
        return self._labels.get(name, 0)


class RangeSums:
    """Counts and times by range name."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[int, int]] = {}

    def add(self, name: str, count: int, time_ns: int) -> None:
        known_count, known_ns = self._sums.get(name, (0, 0))
        self._sums[name] = (known_count + count, known_ns + time_ns)

    def snapshot(self) -> tuple[RangeSum, ...]:
        return tuple(RangeSum(name, *self._sums[name]) for name in sorted(self._sums))
