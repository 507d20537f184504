"""Terminal output, error handling and signal handling for the commands."""

import io
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature

import typer
from rich.console import Console

from bayes_gpua.errors import BayesGpuaError, escape_multiline_text
from bayes_gpua.messages import MessageSource, format_for_cli

# Markup is disabled because the output contains labels from the user's data.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def handle_cli_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Print warnings and user errors without tracebacks. An error gives exit status 1."""

    def print_message(severity: str, message: MessageSource) -> None:
        print_text(f"{severity}: {format_for_cli(message, get_flags(command))}", stderr)

    @wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        _configure_stdout_encoding()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message("Warning", message)
            try:
                command(*args, **kwargs)
            except BrokenPipeError:
                raise  # Typer exits silently, as a pipe to `head` requires.
            except (BayesGpuaError, OSError) as error:
                print_message("Error", error)
                raise typer.Exit(1) from None
            except MemoryError as error:
                print_message("Error", f"Out of memory ({error}). Use fewer rows or terms.")
                raise typer.Exit(1) from None

    return run_command


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def get_flags(command: Callable[..., None]) -> dict[str, str]:
    """Map each optional parameter of `command` to its flag."""
    parameters = signature(command).parameters.values()
    return {x.name: format_flag(x.name) for x in parameters if x.default is not x.empty}


def print_text(text: str, console: Console = stdout, style: str | None = None) -> None:
    """Print with control characters escaped, and without wrapping so that paths can be copied."""
    console.print(escape_multiline_text(text), style=style, soft_wrap=True)


@contextmanager
def show_progress(description: str, *, enabled: bool = True) -> Iterator[None]:
    """Show an indeterminate progress bar with the elapsed time, on a terminal only."""
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    enabled = enabled and is_progress_enabled()
    columns = description, BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not enabled) as progress:
        if enabled:
            stderr.show_cursor()  # `exit_on_interrupt` skips the cleanup that would restore it.
        progress.add_task(description, total=None)
        yield


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Let SIGINT terminate the process immediately. Use it only around code that writes no files.

    Python's handler would wait for the compiler or the sampler to return. Chains are threads, so
    they end with the process.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(previous_handler) else previous_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def is_progress_enabled() -> bool:
    return sys.stderr.isatty()


def _configure_stdout_encoding() -> None:
    """Use UTF-8 for a pipe in any locale. On a terminal, escape what it cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
