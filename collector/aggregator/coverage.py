"""Remembers how much of each past millisecond was covered, at one byte each, for late records."""

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.intervals import Spans
from gpucollect.collector.records import Int64s

BIN_NS = 1_000_000

_UNIT_NS = 4_000
_UNITS_PER_BIN = BIN_NS // _UNIT_NS
_BINS_PER_PAGE = 4096
_PAGE_NS = BIN_NS * _BINS_PER_PAGE


class Coverage:
    """New time is taken to fill a bin's free part first.

    That is exact for bins that a span covers whole, and at most half a bin off at each of its ends.
    """

    def __init__(self) -> None:
        self._pages: dict[int, NDArray[np.uint8]] = {}

    def add(self, spans: Spans) -> int:
        """Adds a union, and returns the time that it newly covers."""
        if not len(spans.starts):
            return 0
        first_bin = int(spans.starts[0]) // BIN_NS
        covered = _covered_by_bin(spans, first_bin)
        grown_ns = 0
        while len(covered):
            page, offset = divmod(first_bin, _BINS_PER_PAGE)
            part, covered = covered[: _BINS_PER_PAGE - offset], covered[_BINS_PER_PAGE - offset :]
            if np.count_nonzero(part):
                grown_ns += self._fill(page, offset, part)
            first_bin += len(part)
        return grown_ns

    def forget_before(self, time_ns: int) -> None:
        for page in [page for page in self._pages if (page + 1) * _PAGE_NS <= time_ns]:
            del self._pages[page]

    def _fill(self, page: int, offset: int, covered: Int64s) -> int:
        if page not in self._pages:
            self._pages[page] = np.zeros(_BINS_PER_PAGE, np.uint8)
        bins = self._pages[page][offset : offset + len(covered)]
        free_ns = BIN_NS - bins.astype(np.int64) * _UNIT_NS
        running_ns = np.minimum(covered, free_ns).cumsum()
        # Rounding the running sum, not each bin, keeps the error from growing with the length.
        units = (running_ns + _UNIT_NS // 2) // _UNIT_NS
        units[1:] -= units[:-1].copy()
        bins[:] = np.minimum(bins + units, _UNITS_PER_BIN)
        return int(running_ns[-1])


def _covered_by_bin(spans: Spans, first_bin: int) -> Int64s:
    last_bin = int(spans.ends[-1]) // BIN_NS
    edges = np.arange(first_bin + 1, last_bin + 2) * BIN_NS
    begun = spans.starts.searchsorted(edges)
    # Several times faster than a running sum over every span.
    firsts = np.concatenate([[0], begun[:-1]])
    lengths_ns = np.zeros(len(spans.starts) + 1, np.int64)
    np.subtract(spans.ends, spans.starts, out=lengths_ns[:-1])
    covered: Int64s = np.add.reduceat(lengths_ns, firsts) * (begun > firsts)
    beyond_edge = np.maximum(spans.ends[begun - 1] - edges, 0)
    covered -= beyond_edge
    covered[1:] += beyond_edge[:-1]
    return covered
