"""VictoriaMetrics scrapes a simulated fleet, vmalert runs the rules, and every panel is timed.

The fleet's first 17 minutes are imported, a node at a time. From then on each node is scraped.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fleet_history import JOB, import_node, import_recorded_series, instance
from benchmarks.process_cost import cpu_s_of, peak_bytes_of
from benchmarks.simulated_fleet import RUN, SimulatedFleet
from tests.deploy.boards import BOARDS, RULES, panel_of, route, target_route, variable_routes
from tests.deploy.full_node import GPUS
from tests.support.commands import http_get, wait_until
from tests.support.ports import listening_port

SCRAPE_S = 15
RANGE_S = 15 * 60
MAX_QUERY_S = 1
MAX_BYTES = 10**9
TRIES = 3

_SERVER_FLAGS = (
    "-memory.allowedBytes=300MB",
    "-promscrape.streamParse",
    "-search.disableCache",  # A query then costs as much the third time as the first.
    "-sortLabels",  # An imported series and its scraped sequel then share their cache entry.
)
# The first point of a graph looks back too.
_PAST_S = RANGE_S + 120
_LATENCY_S = 30
_SETTLING_S = 30
_STEADY_S = 60
# The straggler's alert waits 3 minutes, after a first round that may come 30 s late.
_ALERT_S = 270
_VARIABLES = {"run": RUN, "window": "1m", "__rate_interval": "1m"}


def _start(stack, folder, program, *flags):
    path = shutil.which(program) or sys.exit(f"{program} is not on PATH")
    command = [path, "-httpListenAddr=127.0.0.1:0", "-loggerLevel=ERROR", *flags]
    process = stack.enter_context(subprocess.Popen(command, cwd=folder))
    stack.callback(process.kill)
    return process, f"http://127.0.0.1:{wait_until(lambda: listening_port(process.pid))}"


def _write_targets(folder, fleet):
    targets = [
        {
            "targets": [f"127.0.0.1:{fleet.server_port}"],
            "labels": {"__metrics_path__": f"/{number}", "instance": instance(number)},
        }
        for number in range(len(fleet.nodes))
    ]
    job = {"job_name": JOB, "scrape_interval": f"{SCRAPE_S}s", "static_configs": targets}
    Path(folder, "scrape.yml").write_text(json.dumps({"scrape_configs": [job]}))


def _bring_in(url, fleet):
    """A new series costs far more than a sample, so the nodes join one after another."""
    began = time.monotonic()
    for number in range(len(fleet.nodes)):
        import_node(url, fleet, number, _PAST_S, SCRAPE_S)
        fleet.joined.add(number)
    import_recorded_series(url, RANGE_S)
    print(f"{_PAST_S // 60} minutes imported in {time.monotonic() - began:.0f} s", flush=True)


def _is_all_there(url, fleet):
    """The last scrapes were whole, and a series goes on from its import, with no gap or twin."""
    samples = f"count_over_time(gpucollect_busy_seconds_total[{RANGE_S}s])"
    queries = ("sum(scrape_samples_scraped)", f"count({samples})", f"min({samples})")
    answers = (json.loads(http_get(url + route("query", query=each))) for each in queries)
    scraped, ranks, fewest = (float(each["data"]["result"][0]["value"][1]) for each in answers)
    print(f"{scraped:,.0f} series scraped; {ranks:,.0f} ranks with {fewest:.0f} samples or more")
    is_whole = (scraped, ranks) == (fleet.series, len(fleet.nodes) * GPUS)
    return is_whole and fewest >= RANGE_S // SCRAPE_S - 2


def _routes(board, now):
    yield from variable_routes(board, _VARIABLES, now, RANGE_S)
    for panel in BOARDS[board]["panels"]:
        for target in panel["targets"]:
            path = target_route(target, _VARIABLES, now, RANGE_S, SCRAPE_S)
            yield f"{panel['title']} ({target['refId']})", path


def _cost_s(server, url):
    """The median time of an answer, and the server's CPU time for one, scraping included."""
    times_s, cpu_s = [], cpu_s_of(server.pid)
    for _ in range(TRIES):
        began = time.perf_counter()
        try:
            http_get(url)
        except OSError as error:
            print(f"  {error}: {url}")
            return math.inf, math.nan
        times_s.append(time.perf_counter() - began)
    return sorted(times_s)[TRIES // 2], (cpu_s_of(server.pid) - cpu_s) / TRIES


def _slowest_s(server, url, board):
    routes = _routes(board, time.time() - _LATENCY_S)
    timed = sorted((*_cost_s(server, url + path), name) for name, path in routes)
    print(f"{board}: {len(timed)} queries, median {timed[len(timed) // 2][0]:.2f} s")
    for wall_s, cpu_s, name in timed[-3:]:
        print(f"  {wall_s:.2f} s, {cpu_s:.2f} s of CPU: {name}", flush=True)
    return timed[-1][0]


def _stragglers(url, board):
    target = panel_of(board, "Stragglers")["targets"][0]
    path = target_route(target, _VARIABLES, time.time() - _LATENCY_S, RANGE_S, SCRAPE_S)
    rows = json.loads(http_get(url + path))["data"]["result"]
    return {int(row["metric"]["rank"]) for row in rows if float(row["value"][1]) > 0.01}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    arguments = parser.parse_args()
    straggler = arguments.nodes * GPUS * 3 // 5
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        fleet = SimulatedFleet(arguments.nodes, straggler, _PAST_S)
        _write_targets(folder, fleet)
        scraping = "-promscrape.config=scrape.yml"
        server, url = _start(stack, folder, "victoria-metrics", scraping, *_SERVER_FLAGS)
        print(f"{arguments.nodes} nodes, {fleet.series:,} series, at {url}", flush=True)
        _bring_in(url, fleet)
        print(f"peak so far: {peak_bytes_of(server.pid) / 1e6:.0f} MB", flush=True)
        peers = (f"-datasource.url={url}", f"-remoteWrite.url={url}")
        notifier = f"-notifier.url=http://127.0.0.1:{fleet.server_port}"
        rules, _ = _start(stack, folder, "vmalert", f"-rule={RULES}", notifier, *peers)
        alert_due = time.monotonic() + _ALERT_S
        time.sleep(_SETTLING_S)
        cpu_s = cpu_s_of(server.pid)
        time.sleep(_STEADY_S)
        cores = (cpu_s_of(server.pid) - cpu_s) / _STEADY_S
        print(
            f"scraping and rules: {cores:.0%} of a core, {peak_bytes_of(server.pid) / 1e6:.0f} MB"
        )
        slowest_s = max(_slowest_s(server, url, board) for board in ("run", "fleet"))
        peak_bytes = peak_bytes_of(server.pid)
        print(f"load average {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
        print(
            f"peak: {peak_bytes / 1e6:.0f} MB, and vmalert {peak_bytes_of(rules.pid) / 1e6:.0f} MB"
        )
        for board in ("communication", "kernels"):
            _slowest_s(server, url, board)
        print(f"peak with those: {peak_bytes_of(server.pid) / 1e6:.0f} MB")
        while not fleet.alerts and time.monotonic() < alert_due:
            time.sleep(1)
        found = [_stragglers(url, board) for board in ("run", "fleet")]
        print(f"planted rank {straggler}; the panels name {found}; alerts: {sorted(fleet.alerts)}")
        is_whole = _is_all_there(url, fleet)
    is_found = found == [{straggler}] * 2 and fleet.alerts == {("GpuStraggler", str(straggler))}
    is_met = is_found and is_whole and slowest_s <= MAX_QUERY_S and peak_bytes <= MAX_BYTES
    print(f"{'met' if is_met else 'NOT met'}: {peak_bytes / 1e6:.0f} MB, {slowest_s:.2f} s at most")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
