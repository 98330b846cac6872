"""A real `serve` under eight ranks and their sampler, with a capture and scrapes."""

import re
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import zmq

from benchmarks.live_workload import HEARTBEAT_NS, Rounds, count_records
from benchmarks.process_cost import cpu_s_of, peak_bytes_of
from benchmarks.workload import ROWS_PER_MESSAGE
from gpucollect.collector.endpoint import Endpoint
from gpucollect.collector.messages import Heartbeat, Process, Source
from gpucollect.collector.records import KERNEL
from gpucollect.collector.sender import Sender
from gpucollect.collector.stream_writer import StreamWriter
from tests.support.commands import Background, http_get, wait_until
from tests.support.node import Node

RANKS = 8

_RECORDS = re.compile(r"^gpucollect_records_total\{.*\} (\S+)$", re.MULTILINE)
_MARKERS = re.compile(r'^gpucollect_memsets_total\{.*run="latency".*\} (\S+)$', re.MULTILINE)
_POLL_S = 0.02
_IDLE_S = 0.2
_WARM_UP_SPEED = 10
_BETWEEN_TRIALS_S = 0.07
_MAX_WAIT_S = 10
_QUEUED_MESSAGES = (16 << 20) // (ROWS_PER_MESSAGE * KERNEL.itemsize)
"""As many as the probe's queue holds. A paced stream that finds it full has lost records."""

_LATENCY_JOB = """
gpu = Gpu()
busy = [gpu.work(KERNEL, n * 1000, n * 1000 + 500, name="k") for n in range(100)]
def work():
    while True:
        gpu.play(busy)
        time.sleep(0.01)
threading.Thread(target=work, daemon=True).start()
for line in sys.stdin:
    gpu.memset(1, 0, 1000)
"""


@dataclass(frozen=True)
class Cost:
    records_per_cpu_s: float
    cores: float
    peak_mb: float
    dropped_messages: int


def cost(rounds: Rounds, scrape_s: float = 1, warm_up_s: int = 0) -> Cost:
    """Sends in real time, after the streams' descriptions and a warm-up that is not timed."""
    first = 1 + warm_up_s * 10**9 // HEARTBEAT_NS
    warm_up, timed = rounds[:first], rounds[first:]
    with _daemon() as (daemon, endpoint), _sockets(endpoint, rounds) as sockets:
        dropped = _send(sockets, warm_up, _WARM_UP_SPEED)
        wait_until(lambda: daemon.scrape().total("daemon_streams") >= RANKS)
        cpu_before_s = _idle_cpu_s(daemon.process.pid)
        with _scraping(daemon.url, scrape_s):
            dropped += _send(sockets, timed)
            cpu_s = _idle_cpu_s(daemon.process.pid) - cpu_before_s
        if not dropped and _total(_RECORDS, daemon.url) != count_records(rounds):
            raise SystemExit("the daemon lost records that it was sent")
        sent_s = (len(timed) - 1) * HEARTBEAT_NS / 1e9  # The last round only says goodbye.
        return Cost(
            (_total(_RECORDS, daemon.url) - count_records(warm_up)) / cpu_s,
            cpu_s / sent_s,
            peak_bytes_of(daemon.process.pid) / 1e6,
            dropped,
        )


def latencies_s(rounds: Rounds, trials: int) -> list[float]:
    """From a record entering the stand-in's buffer in a busy job, to a scrape that shows it."""
    with _loaded_daemon(rounds) as (daemon, endpoint), ExitStack() as undo:
        node = Node(Path(undo.enter_context(tempfile.TemporaryDirectory())), Background)
        job = node.start(_LATENCY_JOB, "--connect", endpoint, "--name", "latency")
        undo.callback(job.kill)
        wait_until(lambda: _MARKERS.search(http_get(f"{daemon.url}/metrics")))
        asked: list[float] = []
        seen: list[float] = []
        while len(seen) < trials:
            if len(asked) < trials:
                asked.append(time.monotonic())
                job.proceed()
            time.sleep(_POLL_S)
            shown = _total(_MARKERS, daemon.url)
            seen += [time.monotonic()] * (shown - len(seen))
        return [after - before for before, after in zip(asked, seen, strict=True)]


def intake_waits_s(rounds: Rounds, trials: int) -> list[float]:
    """How long a heartbeat waits to be booked, while scrapes follow each other without a pause."""
    writer = StreamWriter(Process(Source.CUPTI, "waiting"))
    waits_s = []
    with (
        _loaded_daemon(rounds) as (daemon, endpoint),
        closing(Sender(Endpoint(Path(endpoint.removeprefix("ipc://"))), print)) as sender,
        _scraping(daemon.url, 0),
    ):
        for message in [
            *writer.describe(),
            *(writer.batch(n, {}, Heartbeat()) for n in range(trials)),
        ]:
            time.sleep(_BETWEEN_TRIALS_S)
            began_s = time.monotonic()
            sender.offer(message)
            if not sender.wait_until_booked(_MAX_WAIT_S):
                raise SystemExit("the daemon did not answer")
            waits_s.append(time.monotonic() - began_s)
    return waits_s[1:]


@contextmanager
def _loaded_daemon(rounds: Rounds) -> Iterator[tuple[Background, str]]:
    with _daemon() as (daemon, endpoint), _sockets(endpoint, rounds) as sockets:
        load = threading.Thread(target=_send, args=(sockets, rounds))
        load.start()
        try:
            yield daemon, endpoint
        finally:
            load.join()


@contextmanager
def _daemon() -> Iterator[tuple[Background, str]]:
    with tempfile.TemporaryDirectory() as folder:
        options = ("--listen", f"{folder}/s", "--capture", f"{folder}/c.gpucap")
        daemon = Background("serve", "--http", ":0", *options)
        try:
            yield daemon, daemon.wait_for(r"ready for --connect (\S+)")[1]
        finally:
            daemon.kill()


@contextmanager
def _sockets(endpoint: str, rounds: Rounds) -> Iterator[list["zmq.Socket[bytes]"]]:
    context = zmq.Context()
    sockets = [context.socket(zmq.DEALER) for _ in rounds[0]]
    for socket in sockets:
        socket.sndhwm = _QUEUED_MESSAGES
        socket.connect(endpoint)
    try:
        yield sockets
    finally:
        context.destroy(linger=0)


def _send(sockets: Sequence["zmq.Socket[bytes]"], rounds: Rounds, speed: float = 1) -> int:
    dropped = 0
    began_s = time.monotonic()
    for number, ranks in enumerate(rounds):
        time.sleep(max(0, began_s + number * HEARTBEAT_NS / 1e9 / speed - time.monotonic()))
        for socket, messages in zip(sockets, ranks, strict=True):
            for message in messages:
                try:
                    socket.send(message, zmq.NOBLOCK, copy=False)
                except zmq.Again:
                    dropped += 1
    return dropped


@contextmanager
def _scraping(url: str, interval_s: float) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(interval_s):
            http_get(f"{url}/metrics")

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _total(series: re.Pattern[str], url: str) -> int:
    return round(sum(map(float, series.findall(http_get(f"{url}/metrics")))))


def _idle_cpu_s(pid: int) -> float:
    """Once it has worked off its backlog. Asking it would cost it a scrape."""
    before_s, now_s = -1.0, cpu_s_of(pid)
    while now_s > before_s:
        time.sleep(_IDLE_S)
        before_s, now_s = now_s, cpu_s_of(pid)
    return now_s
