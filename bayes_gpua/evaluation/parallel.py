"""Run independent jobs in processes through joblib, or in threads."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import islice
from numbers import Integral
from typing import Any

import joblib
from threadpoolctl import threadpool_limits

from bayes_gpua.backends.blas import limit_blas_threads
from bayes_gpua.errors import BayesGpuaError, FitWarning, ModelError

_MAX_THREADS = 4  # Each holds its own temporary arrays.

# Starts a job, and returns a function that waits for its result.
type JobStarter = Callable[[Callable[[], Any]], Callable[[], Any]]


def run_jobs[T](jobs: Sequence[Callable[[], T]], n_jobs: int | None, error_prefix: str) -> list[T]:
    """Return each job's result. `error_prefix` is formatted with the index of a job that fails."""
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and n_jobs):
        raise ModelError(f"n_jobs is a number of processes, or -1 for all cores, not {n_jobs!r}.")
    run_job = joblib.delayed(_run_job)
    return joblib.Parallel(n_jobs)(run_job(x, error_prefix.format(i)) for i, x in enumerate(jobs))


def map_in_threads[T, R](function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Map lazily and in order. The first call runs alone, so that it can fill caches."""
    thread_count = min(joblib.cpu_count(), _MAX_THREADS)
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as executor:
        yield from map(function, islice(items, 1))
        yield from executor.map(function, items, buffersize=2 * thread_count)


@contextmanager
def open_thread_pool(max_thread_count: int) -> Iterator[JobStarter]:
    """Run jobs in the background. The calling thread counts towards `max_thread_count`.

    A job that no thread has started when its result is requested runs in the requesting thread.
    """
    worker_count = min(joblib.cpu_count(), _MAX_THREADS, max_thread_count) - 1
    if not worker_count:
        yield cache
        return

    def start_job(job: Callable[[], Any]) -> Callable[[], Any]:
        future = executor.submit(job)
        return cache(lambda: job() if future.cancel() else future.result())

    executor = ThreadPoolExecutor(worker_count)
    try:
        with limit_blas_threads():
            yield start_job
    finally:
        # After an error or an interrupt, do not wait for the running jobs.
        executor.shutdown(wait=False, cancel_futures=True)


def _run_job[T](job: Callable[[], T], error_prefix: str) -> T:
    # A single thread makes rounding errors independent of n_jobs.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            return job()
        except BayesGpuaError as error:
            raise type(error)(t"{error_prefix}: {error}") from error
