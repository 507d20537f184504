"""Cache each trial's result on disk as it completes, so that an interrupted run can resume."""

import hashlib
import json
import re
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from threadpoolctl import threadpool_limits

import bayes_gpua as bg

CACHE_DIRECTORY = Path(__file__).parents[2] / ".calibration_cache"

type Trial = Callable[[int], dict[str, Any]]


@dataclass(frozen=True)
class Runner:
    """Runs a trial for the seeds 0, 1, 2, ...

    Attributes:
        only: Studies whose names contain none of these words are skipped.
        max_seed_count: A limit on the seeds of each study.
        fresh: Discard the cached results of the studies that are run.
    """

    only: tuple[str, ...] = ()
    max_seed_count: int | None = None
    fresh: bool = False
    n_jobs: int = 1

    def is_selected(self, name: str) -> bool:
        return not self.only or any(word.lower() in name.lower() for word in self.only)

    def run_study(self, name: str, trial: Trial, seed_count: int) -> pd.DataFrame:
        """A row for each seed."""
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        path = CACHE_DIRECTORY / (re.sub(r"\W+", "-", name.lower()) + ".jsonl")
        cached = {} if self.fresh else _read_cache(path)
        # Rewriting the file drops a truncated last line.
        path.write_text("".join(json.dumps(row) + "\n" for row in cached.values()))
        seeds = range(min(seed_count, self.max_seed_count or seed_count))
        calls = (
            joblib.delayed(_run_timed_trial)(trial, seed) for seed in seeds if seed not in cached
        )
        for row in joblib.Parallel(self.n_jobs, return_as="generator_unordered")(calls):
            cached[row["seed"]] = row
            with path.open("a") as file:
                print(json.dumps(row), file=file)
        table = pd.DataFrame([cached[seed] for seed in seeds])
        status = f"{name}: {len(table)} seeds, {table['seconds'].sum():.0f} s of CPU"
        if stale_count := (table["code"] != _hash_source()).sum():
            status += (
                f"; {stale_count} are from a different source version, and --fresh reruns them"
            )
        print(status, file=sys.stderr)
        return table


def _read_cache(path: Path) -> dict[int, dict[str, Any]]:
    lines = path.read_text().splitlines() if path.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith('"done": true}')]
    return {row["seed"]: row for row in rows}


def _run_timed_trial(trial: Trial, seed: int) -> dict[str, Any]:
    code, start = _hash_source(), time.process_time()
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=bg.FitWarning):
        row = trial(seed)
    return {"seed": seed, **row, "seconds": time.process_time() - start, "code": code, "done": True}


@cache
def _hash_source() -> str:
    sources = sorted(Path(bg.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
