"""Presents the processes of other tools' files as streams, in the order of their time."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from gpucollect.collector.messages import Communicator, Device, End, Heartbeat, Message, Process
from gpucollect.collector.records import NO_DEVICE, Kind, Rows
from gpucollect.collector.stream_writer import StreamWriter
from gpucollect.replay.readers.identity import Claim, owners
from gpucollect.replay.readers.packed import PackedRows
from gpucollect.replay.recording import Recording

_MAX_RUN_IN_UUID = 200


@dataclass(frozen=True)
class ImportedProcess:
    """All of one process. `devices` holds what the file says of GPUs, used or not, by ordinal."""

    process: Process
    devices: Mapping[int, Device]
    names: Mapping[int, str]
    shapes: Rows
    rows: Mapping[Kind, Rows]
    communicators: Sequence[Communicator] = ()
    traces_migrations: bool = False

    def ordinals(self, *fields: str) -> set[int]:
        columns = (
            rows[field]
            for rows in self.rows.values()
            for field in fields
            if field in (rows.dtype.names or ())
        )
        found = {each for column in columns for each in np.unique(column).tolist()}
        if "device" in fields:
            found.update(each.device for each in self.communicators if each.device is not None)
        return found - {NO_DEVICE}


class PackedProcess:
    """An imported process in the form in which it waits for the others. It pickles."""

    def __init__(self, imported: ImportedProcess) -> None:
        self.process = imported.process
        self.rows = PackedRows(imported.rows)
        self.claim = _claim(imported, self.rows)
        self._worked = imported.ordinals("device")
        self._peers = imported.ordinals("src_device", "dst_device")
        self._tables = dataclasses.replace(imported, rows={})

    def messages(self, owner: str) -> Iterator[Message]:
        tables, first_ns, last_ns = self._tables, self.rows.first_ns, self.rows.last_ns
        writer = StreamWriter(self.process)
        devices = list(self._devices(owner))
        yield from writer.describe(devices, tables.names, tables.shapes, tables.communicators)
        for time_ns, rows in self.rows:
            yield writer.batch(time_ns, rows, Heartbeat(time_ns - first_ns))
        last = Heartbeat(last_ns - first_ns, traces_migrations=tables.traces_migrations)
        yield writer.batch(last_ns, {}, last, End.FINISHED)

    def _devices(self, owner: str) -> Iterator[Device]:
        """Where ordinals are not the node's, a copy's peer cannot be told, and is left unknown.

        A UUID that the file itself gives settles both.
        """
        known, peers = self._tables.devices, self._peers
        if owner:
            peers = peers & {ordinal for ordinal, device in known.items() if device.uuid}
        for ordinal in sorted(self._worked | peers):
            device = known.get(ordinal, Device(ordinal, ""))
            uuid = device.uuid or f"{self.process.run[:_MAX_RUN_IN_UUID]}-{owner}gpu{ordinal}"
            yield replace(device, uuid=uuid, number=ordinal)


def as_recordings(processes: Iterable[ImportedProcess]) -> list[Recording]:
    return packed_recordings(map(PackedProcess, processes))


def packed_recordings(processes: Iterable[PackedProcess]) -> list[Recording]:
    """In rank order, which is the order in which their GPUs get numbers."""
    ordered = sorted(processes, key=lambda each: (each.process.rank is None, each.process.rank))
    pairs = zip(ordered, owners([each.claim for each in ordered]), strict=True)
    return [partial(each.messages, owner) for each, owner in pairs]


def _claim(imported: ImportedProcess, packed: PackedRows) -> Claim:
    work: Counter[int] = Counter()
    for kind, rows in imported.rows.items():
        # Counters come from a second run of the job, which is no rival for its GPU.
        if "device" in (rows.dtype.names or ()) and kind != Kind.LAUNCH_COUNTER:
            ordinals, counts = np.unique(rows["device"], return_counts=True)
            work.update(dict(zip(ordinals.tolist(), counts.tolist(), strict=True)))
    work.update(each.device for each in imported.communicators if each.device is not None)
    ordinal = work.most_common(1)[0][0] if work else None
    device = None if ordinal is None else imported.devices.get(ordinal)
    model = device.model if device else ""
    process = imported.process
    return Claim(process.node, process.rank, ordinal, model, packed.first_ns, packed.last_ns)
