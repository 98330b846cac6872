"""The process that serves one job's wrappers on one node, until its last stream closes."""

import queue
import select
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path

from gpucollect.collector.daemon import SUMMARY_KERNELS, Upkeep
from gpucollect.collector.errors import GpucollectError
from gpucollect.collector.listener import Listener
from gpucollect.job.control import Channel, Failed, Goodbye, Leave, Notice, Ready, Start
from gpucollect.job.rendezvous import locked
from gpucollect.outputs import Tolerance, open_port
from gpucollect.service import OpenSockets, Service

_POLL_S = 0.1
_WRAPPER_TIMEOUT_S = 2.0
# A process that lives sends a heartbeat several times within this.
_QUIET_S = 0.6
_SETTLE_S = 1.5
_SETTLE_POLL_S = 0.01
_ORPHAN_QUIET_S = 10.0


class JobDaemon:
    """`listener` is where the job's other wrappers call, if there can be any."""

    def __init__(self, first: Channel, listener: socket.socket | None, place: Path | None) -> None:
        self._wrappers = [first]
        self._place = place
        self._listener = listener
        self._notices: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._had_job = False
        self._messages = 0
        self._heard_at = time.monotonic()

    def run(self, start: Start, early: Listener) -> None:
        tolerance = Tolerance.NONE if start.strict else Tolerance.ANYTHING
        try:
            sockets = OpenSockets(early, open_port(start.outputs, self._notices.put, tolerance))
            service = Service(
                start.outputs, self._notices.put, tolerance, endpoint=sockets, upkeep=Upkeep()
            )
        except GpucollectError as error:
            self._fail(str(error))
            return
        with service:
            self._serve(service)

    def _fail(self, reason: str) -> None:
        while (late := self._close_door()) is not None:
            self._wrappers.append(late)
        for wrapper in self._wrappers:
            wrapper.send(Failed(reason))

    def _serve(self, service: Service) -> None:
        ready = Ready(service.announcement)
        self._pass_on_notices(self._wrappers[0])
        self._wrappers[0].send(ready)
        service.daemon.caught_up.wait(_SETTLE_S)
        while True:
            leaver, leave = self._wait_for_wrappers(ready)
            if not self._wrappers and self._is_over(service, was_asked=leave is not None):
                late = self._close_door()
                if late is None:
                    self._finish(service, leaver, leave)
                    return
                self._admit(late, ready)
            if leaver is not None:
                # With no wrapper left, this is the summary so far: a process outlives its job.
                report = None if self._wrappers else service.daemon.report(None, SUMMARY_KERNELS)
                leaver.send(Goodbye.of(report))
                leaver.connection.close()

    def _wait_for_wrappers(self, ready: Ready) -> tuple[Channel | None, Leave | None]:
        """Returns a wrapper that has gone, with what it said if it was not killed."""
        if self._wrappers:
            self._pass_on_notices(self._wrappers[0])
        connections = {wrapper.connection: wrapper for wrapper in self._wrappers}
        watched = [*([self._listener] if self._listener else []), *connections]
        for readable in select.select(watched, [], [], _POLL_S)[0][:1]:
            if readable is self._listener:
                self._admit(Channel(readable.accept()[0]), ready)
                continue
            wrapper = connections[readable]
            message = wrapper.receive()
            leave = message if isinstance(message, Leave) else None
            self._wrappers.remove(wrapper)
            self._had_job |= leave is None or leave.had_job
            self._heard_at = time.monotonic()
            return wrapper, leave
        return None, None

    def _admit(self, wrapper: Channel, ready: Ready) -> None:
        wrapper.connection.settimeout(_WRAPPER_TIMEOUT_S)
        wrapper.send(ready)
        self._wrappers.append(wrapper)

    def _pass_on_notices(self, wrapper: Channel) -> None:
        while not self._notices.empty():
            wrapper.send(Notice(self._notices.get()))

    def _is_over(self, service: Service, was_asked: bool) -> bool:
        """A stream that is open may be a process that was killed, or one that still runs."""
        if not was_asked:
            return self._quiet_s(service) > _ORPHAN_QUIET_S
        deadline = time.monotonic() + _SETTLE_S
        while service.daemon.health().open_streams and self._quiet_s(service) < _QUIET_S:
            if time.monotonic() > deadline:
                return False
            time.sleep(_SETTLE_POLL_S)
        return True

    def _quiet_s(self, service: Service) -> float:
        messages = service.daemon.health().messages
        if messages != self._messages:
            self._messages = messages
            self._heard_at = time.monotonic()
        return time.monotonic() - self._heard_at

    def _close_door(self) -> Channel | None:
        """Stops listening, unless a wrapper has just called: then that one is returned."""
        if self._listener is None or self._place is None:
            return None
        with locked(self._place):
            if select.select([self._listener], [], [], 0)[0]:
                return Channel(self._listener.accept()[0])
            self._place.unlink(missing_ok=True)
            self._listener.close()
        self._listener = None
        return None

    def _finish(self, service: Service, last: Channel | None, leave: Leave | None) -> None:
        service.keeps_capture = self._had_job
        with closing(service):
            report = service.finish()
            if last is not None and leave is not None:
                self._pass_on_notices(last)
                last.send(Goodbye.of(report))
                if leave.wait_for_scrape_s:
                    _wait_for_scrape(service, last, leave.wait_for_scrape_s)
        shutil.rmtree(service.daemon.endpoint.path.parent, ignore_errors=True)
        if last is not None:
            last.connection.close()


def _wait_for_scrape(service: Service, wrapper: Channel, timeout_s: float) -> None:
    wrapper.send(Notice(f"waiting up to {timeout_s:g} s for a last scrape"))
    deadline = time.monotonic() + timeout_s
    while not service.wait_for_scrape(_POLL_S):
        has_hung_up = select.select([wrapper.connection], [], [], 0)[0]
        if has_hung_up or time.monotonic() > deadline:
            wrapper.send(Notice(f"no scrape came within {timeout_s:g} s"))
            return


def serve_job(listener: Listener, first: socket.socket, door: socket.socket | None) -> None:
    first.settimeout(_WRAPPER_TIMEOUT_S)
    channel = Channel(first)
    start = channel.receive()
    if isinstance(start, Start):
        JobDaemon(channel, door, start.place).run(start, listener)
