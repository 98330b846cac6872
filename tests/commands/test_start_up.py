"""A job starts ahead of our slow imports, and nothing is lost by that."""

import os
import signal

import pytest

from tests.standin.build import ROOT
from tests.support.commands import has_ended, json_report, wait_until
from tests.support.scrape import Scrape

# Holds these imports up for as long as the file `held` exists, as a slow file system would.
# `held.PID` shows that a process has come to one.
GATE = """
import os, sys, time
class Gate:
    def find_spec(name, *_):
        while name in ("numpy", "rich") and os.path.exists(os.environ["HELD"]):
            open(f"{os.environ['HELD']}.{os.getpid()}", "w").close()
            time.sleep(0.01)
sys.meta_path.insert(0, Gate)
"""
# In more messages than the daemon queues for a peer once it reads.
KERNELS = 250_000
# CUPTI holds them until the end, since they come faster than a busy machine would pack them.
WORK = f"""
gpu = Gpu()
gpu.play([gpu.work(KERNEL, 0, 10, name="k", unfinished=1)], {KERNELS}, 20)
gpu.cupti.standin_synchronize()
print("pid", os.getpid())
"""


@pytest.fixture
def slow_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GATE)
    (held := tmp_path / "held").touch()
    yield held, {"HELD": held, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    held.unlink(missing_ok=True)


def test_jobs_that_end_before_our_imports_lose_nothing(node, tmp_path, slow_imports):
    held, variables = slow_imports
    capture, textfile = tmp_path / "c.gpucap", tmp_path / "final.prom"
    options = ("--name", tmp_path, "--capture", capture, "--textfile", textfile)
    ranks = [node.start(WORK, *options, RANK=rank, **variables) for rank in range(2)]
    for rank in ranks:
        pid = int(rank.wait_for(r"pid (\d+)\n")[1])
        wait_until(lambda pid=pid: has_ended(pid))
    assert not capture.exists()
    held.unlink()
    output = "".join(rank.finish() for rank in ranks)
    assert output.count("Records: 0 lost") == 1
    launches = Scrape(textfile.read_text()).by("kernel_launches_total", "rank")
    assert launches == {"0": KERNELS, "1": KERNELS}
    totals = json_report(capture)["totals"]
    assert (totals["kernels"], totals["unknown_losses"]) == (2 * KERNELS, 0)


def test_a_job_with_a_backlog_goes_on_being_collected(node, slow_imports):
    held, variables = slow_imports
    run = node.start(f'{WORK}input()\ngpu.kernel("later", 10 * MS, 11 * MS)', **variables)
    run.wait_for("pid")
    held.unlink()
    run.scrape_when(lambda scrape: scrape.total("kernel_launches_total") == KERNELS)
    run.proceed()
    assert f"{KERNELS + 1:,} kernels" in run.finish()


def test_nvml_is_first_read_ahead_of_our_imports(node, tmp_path, slow_imports):
    held, variables = slow_imports
    node.set_nvml({"0.energy": 1000})
    textfile = tmp_path / "final.prom"
    run = node.start(["sh", "-c", "echo up; read line"], "--textfile", textfile, **variables)
    run.wait_for("up")
    wait_until((tmp_path / f"held.{run.process.pid}").exists)
    node.set_nvml({"0.energy": 8000})
    run.proceed()
    held.unlink()
    run.finish()
    assert Scrape(textfile.read_text()).total("gpu_energy_joules_total") == 7


@pytest.mark.parametrize(
    ("number", "notice"),
    [(signal.SIGKILL, "the daemon has died"), (signal.SIGSTOP, "the daemon is stopped")],
)
def test_a_daemon_that_never_gets_ready_costs_one_notice(node, slow_imports, number, notice):
    held, variables = slow_imports
    run = node.start(["sh", "-c", "echo up; read line; exit 4"], **variables)
    run.wait_for("up")
    daemon = run.daemon_pid()
    os.kill(daemon, number)
    try:
        held.unlink()
        run.proceed()
        _, said = run.finish(status=4).splitlines()
    finally:
        if number == signal.SIGSTOP:
            os.kill(daemon, signal.SIGCONT)
    assert notice in said
