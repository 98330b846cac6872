"""Keeps a bounded history of rows, in chunks that a search by key can mostly skip."""

from collections import deque
from itertools import takewhile
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpucollect.collector.aggregator.arrays import Columns, joined_columns, joined_rows, rows_at
from gpucollect.collector.records import Rows

Item = TypeVar("Item")

_MAX_CHUNKS = 1024


class _Chunk(NamedTuple):
    item: Any
    rows: int
    low: int
    high: int
    highest: int
    """Of this chunk and all before it."""


class Recent(Generic[Item]):
    """`forgotten` is the highest key that has been dropped to make room."""

    def __init__(self, max_rows: int) -> None:
        self.forgotten = -1
        self._max_rows = max_rows
        self._chunks: deque[_Chunk] = deque()
        self._rows = 0

    @property
    def is_over(self) -> bool:
        return self._rows > self._max_rows

    def trim(self, max_rows: int | None = None) -> None:
        """The latest chunk stays, whatever its size."""
        max_rows = max_rows or self._max_rows
        while len(self._chunks) > (1 if self._rows > max_rows else _MAX_CHUNKS):
            self._drop_oldest()

    def forget_below(self, key: int) -> None:
        while self._chunks and self._chunks[0].high < key:
            self._drop_oldest()

    def _append(self, item: Item, rows: int, low: int, high: int) -> None:
        highest = max(high, self._chunks[-1].highest) if self._chunks else high
        self._chunks.append(_Chunk(item, rows, low, high, highest))
        self._rows += rows

    def _overlapping(self, low: int, high: int) -> list[Item]:
        later = takewhile(lambda each: each.highest >= low, reversed(self._chunks))
        return [each.item for each in later if each.low <= high and each.high >= low][::-1]

    def _drop_oldest(self) -> None:
        oldest = self._chunks.popleft()
        self._rows -= oldest.rows
        self.forgotten = max(self.forgotten, oldest.high)


class RecentRows(Recent[Rows]):
    """Rows with a span, whose keys are the times inside it."""

    def __init__(self, layout: np.dtype[Any], max_rows: int) -> None:
        super().__init__(max_rows)
        self._layout = layout

    def add(self, rows: Rows) -> None:
        self._append(rows, len(rows), int(rows["start_ns"].min()), int(rows["end_ns"].max()))
        self.trim()

    def around(self, low: int, high: int) -> Rows:
        """Every row with a key in this interval, among others, oldest first."""
        return joined_rows(self._overlapping(low, high), self._layout)


class RecentColumns(Recent[Columns]):
    """`key` names the column that they are looked up by."""

    def __init__(self, empty: Columns, key: str, max_rows: int) -> None:
        super().__init__(max_rows)
        self._empty = empty
        self._key = attrgetter(key)

    def add(self, table: Columns) -> None:
        if len(keys := self._key(table)):
            self._append(table, len(keys), int(keys.min()), int(keys.max()))

    def around(self, low: int, high: int) -> Columns:
        """Every row with a key in this interval, among others, oldest first."""
        parts = self._overlapping(low, high)
        if not parts:
            return self._empty
        first = (self._key(parts[0]) >= low).argmax()
        return joined_columns([rows_at(parts[0], slice(first, None)), *parts[1:]])
