"""The probe's CPU time for a record, beside cupti-python's objects made into tuples and msgpack.

cupti-python may run only over NVIDIA's libcupti. So the stand-in's buffers are saved by one
process, and decoded by another, which runs this module.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgpack

from benchmarks import probe
from benchmarks.workload import Workload
from tests.collector.sources.cupti_python.scripted import install, kept
from tests.standin import driver
from tests.standin.build import ROOT
from tests.standin.releases import BUILD
from tests.support.node import Node

NEWEST_BINDING = "13.4.0"

_DUMPER = ROOT / "tests/collector/sources/cupti_python/dump_records.py"
_PLACE = "kind start end correlation_id device_id context_id stream_id graph_id"
# What the probe reads of each kind, and no more.
_FIELDS = {
    driver.KERNEL: f"{_PLACE} name grid_x grid_y grid_z block_x block_y block_z"
    " registers_per_thread static_shared_memory dynamic_shared_memory local_memory_per_thread",
    driver.MEMCPY: f"{_PLACE} bytes copy_kind src_kind dst_kind",
    driver.MEMSET: f"{_PLACE} bytes value memory_kind",
    driver.RUNTIME: "kind start end correlation_id cbid thread_id return_value",
}
_PASSES = 3


@dataclass(frozen=True)
class ObjectsCost:
    """CPU time for each record. `binding` is cupti-python's version."""

    binding: str
    making_ns: float
    """With `from_ptr`. Without a driver, the binding's callback that makes them cannot run."""
    reading_ns: float
    """Into tuples, and those into msgpack."""


@dataclass(frozen=True)
class RecordCost:
    """One round. `objects` has an entry for each release of cupti-python."""

    probe_ns: float
    objects: tuple[ObjectsCost, ...]


def measure(workload: Workload, records: int, rounds: int) -> list[RecordCost]:
    """Beside the installed cupti-python and the newest, which is fetched the first time."""
    environments = [dict(os.environ), {**os.environ, "PYTHONPATH": str(_fetch_newest())}]
    with tempfile.TemporaryDirectory() as name:
        dump = _dump(workload, Path(name))
        costs = []
        for _ in range(rounds):
            probe_ns = probe.nanoseconds_per_record(workload, records)
            objects = tuple(_objects_cost(dump, each) for each in environments)
            costs.append(RecordCost(probe_ns, objects))
        return costs


def _fetch_newest() -> Path:
    """Apart from the environment, whose release is the one that fits torch."""
    folder = BUILD / f"cupti-python-{NEWEST_BINDING}"
    if not folder.exists():
        options = ["--quiet", "--no-warn-conflicts", "--target", str(folder)]
        requirement = f"cupti-python=={NEWEST_BINDING}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return folder


def _dump(workload: Workload, folder: Path) -> Path:
    node, script, dump = Node(folder, None), folder / "script.json", folder / "records"
    script.write_text(json.dumps(probe.script_of(workload)))
    _, job = node.job(f"{probe.LOAD_SCRIPT}gpu.play(array)")
    environment = node.environment(SCRIPT=script)
    subprocess.run([sys.executable, _DUMPER, job, dump], env=environment, check=True)
    return dump


def _objects_cost(dump: Path, environment: dict[str, str]) -> ObjectsCost:
    command = [sys.executable, "-m", "benchmarks.cupti_objects", str(dump)]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return ObjectsCost(*json.loads(output))


def _best_ns(work: Callable[[], object]) -> int:
    costs_ns = []
    for _ in range(_PASSES):
        began_ns = time.thread_time_ns()
        kept(work())
        costs_ns.append(time.thread_time_ns() - began_ns)
    return min(costs_ns)


def _making_ns(records: Sequence[Any]) -> int:
    addresses = defaultdict(list)
    for record in records:
        addresses[record.__class__.from_ptr].append(record.ptr)
    # A release that takes an owner copies the record unless it is given one.
    takes_owner = "owner" in records[0].from_ptr.__doc__
    more = (repeat(False), repeat(records)) if takes_owner else ()
    return _best_ns(lambda: [list(map(make, each, *more)) for make, each in addresses.items()])


def _reading_ns(buffers: Sequence[Sequence[Any]]) -> int:
    readers = {kind: attrgetter(*fields.split()) for kind, fields in _FIELDS.items()}
    paired = [[(readers[record.kind], record) for record in buffer] for buffer in buffers]
    return _best_ns(
        lambda: [len(msgpack.packb([read(record) for read, record in each])) for each in paired]
    )


def _time_objects(dump: str) -> tuple[float, float]:
    """In their favour: the best of some passes with warm caches, and no stepping through CUPTI's
    buffer, freeing of objects, garbage collection or sending."""
    gc.disable()
    buffers = [
        [each for each in buffer if each.kind in _FIELDS] for buffer in install(dump).buffers
    ]
    records = [record for buffer in buffers for record in buffer]
    return _making_ns(records) / len(records), _reading_ns(buffers) / len(records)


if __name__ == "__main__":
    print(json.dumps([version("cupti-python"), *_time_objects(sys.argv[1])]), flush=True)
    os._exit(0)  # A record that dies tries to hand its memory back to the binding.
