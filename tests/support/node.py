"""A machine with stand-in GPUs, on which tests run jobs under the real `gpucollect run`."""

import os
import sys
import textwrap
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tests.standin.build import ROOT, build_standin
from tests.standin.releases import DEFAULT
from tests.support.commands import gpucollect
from tests.support.scrape import Scrape

# A line is written at once, so that a notice to the same file or terminal cannot land inside it.
PRELUDE = """import ctypes, os, sys, threading, time
from tests.standin.driver import *
if sys.stdout:
    sys.stdout.reconfigure(write_through=False, line_buffering=True)
"""
_OUTSIDE_SETTINGS = ("CUDA_", "SLURM_", "RANK", "MASTER_", "OMPI_", "PMI")


def uuid_of(minor):
    return f"GPU-{0xA0 + minor:02x}010203-0405-0607-0809-0a0b0c0d0e0f"


@dataclass
class Outcome:
    stdout: str
    stderr: str
    scrape: Scrape
    capture: Path


class Node:
    def __init__(self, folder, background):
        self.folder = folder
        self.release = DEFAULT
        self._background = background
        self._numbers = count()
        self._readings = {}
        self.set_nvml({})

    def environment(self, **variables):
        libraries = build_standin(self.release)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OUTSIDE_SETTINGS)}
        return inherited | {
            "LD_LIBRARY_PATH": str(libraries),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "STANDIN_CUPTI": str(libraries / f"libcupti.so.{self.release.major}"),
            "STANDIN_NVML": str(self.folder / "nvml.txt"),
            **{name: str(value) for name, value in variables.items()},
        }

    def set_nvml(self, readings):
        self._readings |= readings
        draft = self.folder / "nvml.draft"
        draft.write_text("".join(f"{key} {value}\n" for key, value in self._readings.items()))
        draft.replace(self.folder / "nvml.txt")

    def job(self, source):
        """The command of a Python job that has the stand-in's driver imported."""
        script = self.folder / f"job{next(self._numbers)}.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return [sys.executable, script]

    def run(self, job, *options, status=0, **variables):
        command = self.job(job) if isinstance(job, str) else job
        stem = self.folder / f"run{next(self._numbers)}"
        textfile, capture = stem.with_suffix(".prom"), stem.with_suffix(".gpucap")
        outputs = ("--http", ":0", "--textfile", textfile, "--capture", capture)
        environment = self.environment(**variables)
        result = gpucollect(
            "run", *outputs, *options, "--", *command, status=status, env=environment
        )
        return Outcome(result.stdout, result.stderr, Scrape(textfile.read_text()), capture)

    def start(self, job, *options, **variables):
        command = self.job(job) if isinstance(job, str) else job
        http = () if "--connect" in options or "--http" in options else ("--http", ":0")
        environment = self.environment(**variables)
        return self._background("run", *http, *options, "--", *command, env=environment)
