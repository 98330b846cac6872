"""Reads a set of PyTorch profiler traces, one for each process."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpucollect.collector.errors import GpucollectError, Notify
from gpucollect.collector.messages import Process
from gpucollect.collector.records import Kind, Rows, has_valid_times
from gpucollect.replay.readers.files import open_content
from gpucollect.replay.readers.imported import ImportedProcess, PackedProcess, packed_recordings
from gpucollect.replay.readers.json_stream import EVENTS_KEY, CutError, JsonError, JsonStream
from gpucollect.replay.readers.kineto.annotations import assign_slots
from gpucollect.replay.readers.kineto.collectives import Collectives
from gpucollect.replay.readers.kineto.events import add_events
from gpucollect.replay.readers.kineto.fields import Event, decode_events
from gpucollect.replay.readers.kineto.properties import Properties
from gpucollect.replay.readers.kineto.pruning import without_unwanted_events
from gpucollect.replay.readers.parallel import read_each
from gpucollect.replay.readers.rows import RowCollector
from gpucollect.replay.recording import Format, Recording

_SOURCE = "kineto"
_FIRST_KEYS = (b"deviceProperties", b"computeProperties", b"distributedInfo")
_EVENT_PHASE = re.compile(rb'"ph"\s*:')
# Enough events for whole columns to pay, and few enough to stay in the processor's cache.
_BLOCKS_AT_ONCE = 4
_ROWS_HASHED_AT_ONCE = 16384

_AddEvents = Callable[[Iterable[Event]], None]


def _recognises(file: BinaryIO) -> bool:
    stream = JsonStream(file)
    first = stream.peek()
    stream.enter()
    began_like_a_trace = False
    try:
        if first == b"[":
            return stream.peek() == b"{" and bool(_EVENT_PHASE.search(stream.value()))
        for key in stream.keys() if first == b"{" else ():
            if key == EVENTS_KEY:
                return stream.peek() in (b"[", b"")
            began_like_a_trace |= key in _FIRST_KEYS
            stream.value()
    except CutError:
        return True  # Too short to tell, and reading it will say that it is cut.
    except JsonError:
        return began_like_a_trace  # Reading it will say where it is malformed.
    return False


def _read(paths: Sequence[Path], run: str, notify: Notify) -> list[Recording]:
    traces: dict[bytes, tuple[Path, PackedProcess]] = {}
    for path, (trace, fingerprint) in read_each(partial(_read_and_mark, run=run), paths):
        first_path, _ = traces.setdefault(fingerprint, (path, trace))
        if first_path != path and trace.rows:
            notify(f"{path}: skipped: it holds the same records as {first_path.name}")
    return packed_recordings(trace for _, trace in traces.values())


def _read_and_mark(path: Path, run: str) -> tuple[PackedProcess, bytes]:
    trace = _read_trace(path, run)
    return PackedProcess(trace), _fingerprint(trace)


def _read_trace(path: Path, run: str) -> ImportedProcess:
    properties = Properties()
    collector = RowCollector()
    collectives = Collectives()
    add = partial(add_events, rows=collector, collectives=collectives)
    with open_content(path) as file:
        try:
            _walk(JsonStream(file), properties, add)
        except JsonError as error:
            raise GpucollectError(f"{path}: the trace {error}") from error
    rows = dict(sorted(collector.rows().items()))
    calls, communicators = collectives.finish(rows, properties)
    if len(calls):
        rows[Kind.COLLECTIVE] = calls
    if Kind.RANGE in rows:
        assign_slots(rows[Kind.RANGE])
    for each in rows.values():
        _add_base(each, properties.base_ns)
    process = Process(
        _SOURCE,
        run,
        properties.rank,
        node=properties.node,
        imported=True,
        world_size=properties.world_size,
    )
    names, shapes = collector.names(), collector.shapes()
    return ImportedProcess(process, properties.devices, names, shapes, rows, communicators)


def _walk(stream: JsonStream, properties: Properties, add: _AddEvents) -> None:
    if stream.peek() == b"[":
        _walk_events(stream, add)
    else:
        stream.enter()
        for key in stream.keys():  # noqa: SIM118 - not a dict
            if key == EVENTS_KEY and stream.peek() == b"[":
                _walk_events(stream, add)
            else:
                properties.take(key, stream.value())
    stream.finish()


def _walk_events(stream: JsonStream, add: _AddEvents) -> None:
    stream.enter()
    blocks = stream.items(decode_events, without_unwanted_events)
    for first in blocks:
        add(chain(first, chain.from_iterable(islice(blocks, _BLOCKS_AT_ONCE - 1))))


def _add_base(rows: Rows, base_ns: int) -> None:
    """Zeros that stand for a missing time stay zeros."""
    offsets = np.where(has_valid_times(rows["start_ns"], rows["end_ns"]), base_ns, 0)
    rows["start_ns"] += offsets
    rows["end_ns"] += offsets


def _fingerprint(trace: ImportedProcess) -> bytes:
    """Tells a trace from its own gzipped, renamed or reformatted copy.

    The ids of names depend on where blocks end, so their checksums stand in for them.
    """
    digest = hashlib.sha256(repr(trace.process).encode())
    checksums = np.array([0, *(zlib.crc32(name.encode()) for name in trace.names.values())])
    for rows in trace.rows.values():
        for first in range(0, len(rows), _ROWS_HASHED_AT_ONCE):
            part = rows[first : first + _ROWS_HASHED_AT_ONCE].copy()
            if "name" in (part.dtype.names or ()):
                part["name"] = checksums[part["name"]]
            digest.update(part.view(np.uint8).data)
    return digest.digest()


KINETO = Format("PyTorch profiler trace", _recognises, _read)
