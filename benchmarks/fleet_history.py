"""Gives VictoriaMetrics the past of a simulated fleet, so that nobody has to wait for it."""

import json
import re
import time

import msgspec

from tests.deploy.boards import recorded_rules, route
from tests.support.commands import http_get, http_post

JOB = "gpucollect"
_RULE_INTERVAL_S = 30


def instance(number):
    return f"node{number:03}"


def import_node(url, fleet, number, span_s, scrape_s):
    """What its scrapes would have held, under the labels that the live ones get."""
    now = time.time()
    times_s = [now - back_s for back_s in range(span_s, -1, -scrape_s)]
    times_ms = _milliseconds(times_s)
    target = {"job": JOB, "instance": instance(number)}
    past = fleet.past(number, times_s)
    _import(url, ((_labels(series) | target, times_ms, values) for series, values in past))


def import_recorded_series(url, span_s):
    """Each recording rule in turn, over that past, as vmalert's replay does."""
    for name, query in recorded_rules().items():
        http_get(f"{url}/internal/force_flush")
        now = time.time()
        path = route("query_range", query=query, start=now - span_s, end=now, step=_RULE_INTERVAL_S)
        rows = []
        for row in json.loads(http_get(url + path))["data"]["result"]:
            times_s, values = zip(*row["values"], strict=True)
            labels = row["metric"] | {"__name__": name}
            rows.append((labels, _milliseconds(times_s), list(map(float, values))))
        _import(url, rows)


def _milliseconds(times_s):
    return [round(each * 1000) for each in times_s]


def _labels(series):
    return {"__name__": series.partition("{")[0], **dict(re.findall(r'(\w+)="([^"]+)"', series))}


def _import(url, rows):
    lines = [dict(zip(("metric", "timestamps", "values"), row, strict=True)) for row in rows]
    body = msgspec.json.Encoder().encode_lines(lines)
    http_post(f"{url}/api/v1/import", body)
