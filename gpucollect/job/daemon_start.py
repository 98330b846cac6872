"""Takes a job's daemon from listening to serving, unless the job ends first and needs neither."""

import queue
import select
import shutil
import socket
import threading
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from gpucollect.collector.heap import without_collection
from gpucollect.collector.listener import Listener
from gpucollect.exporters.http_port import HttpPort
from gpucollect.job.control import Channel, JobEnded, Unused
from gpucollect.job.rendezvous import Door
from gpucollect.job.request import Request
from gpucollect.outputs import Tolerance, open_port

if TYPE_CHECKING:
    from gpucollect.job.daemon import JobDaemon

_SERVING = "gpucollect.job.daemon"


def start_daemon(
    request: Request, listener: Listener, first: Channel, door: Door
) -> "JobDaemon | None":
    """`first` is the wrapper that forked this process. None if there is nothing to serve."""
    notices: queue.SimpleQueue[str] = queue.SimpleQueue()
    tolerance = Tolerance.NONE if request.strict else Tolerance.ANYTHING
    with without_collection():
        # It is what breaks when an environment changes, which even the shortest job should show.
        import_module("numpy")
        port = open_port(request.outputs, notices.put, tolerance)
        if port is not None:
            notices.put(port.announcement)
        first.send_notices(notices)
        may_go = not request.wants_results and _job_ends_before_imports(first)
        if may_go and not listener.has_waiting() and door.close():
            _leave_unused(listener, port, first)
            return None
        import_module(_SERVING)
    from gpucollect.collector.daemon import Upkeep
    from gpucollect.job.daemon import JobDaemon
    from gpucollect.service import OpenSockets, Service

    sockets = OpenSockets(listener, port)
    service = Service(request.outputs, notices.put, tolerance, endpoint=sockets, upkeep=Upkeep())
    return JobDaemon(service, first, door, notices)


def _job_ends_before_imports(first: Channel) -> bool:
    imported, importing = socket.socketpair()
    threading.Thread(target=_import_serving, args=(importing,), daemon=True).start()
    with imported:
        has_spoken = first.connection in select.select([first.connection, imported], [], [])[0]
    return has_spoken and isinstance(first.receive(), JobEnded)


def _import_serving(closed_when_done: socket.socket) -> None:
    """A failure shows again at use."""
    with closed_when_done, suppress(Exception):
        import_module(_SERVING)


def _leave_unused(listener: Listener, port: HttpPort | None, wrapper: Channel) -> None:
    """The port and the folder are free before the wrapper ends, for the command after it."""
    if port is not None:
        port.close()
    shutil.rmtree(listener.endpoint.path.parent, ignore_errors=True)
    wrapper.send(Unused())
    wrapper.connection.close()
