"""The `bayes-gpua` command. Subcommands import lazily, so that `--help` is fast."""

from collections.abc import Callable
from typing import Annotated

import typer

from bayes_gpua.cli.analyze import analyze
from bayes_gpua.cli.console import handle_cli_errors
from bayes_gpua.cli.demo import demo
from bayes_gpua.cli.design import design
from bayes_gpua.cli.export import export
from bayes_gpua.cli.fit import fit
from bayes_gpua.cli.predict import predict
from bayes_gpua.cli.reproduce import reproduce
from bayes_gpua.cli.simulator import simulator

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: list[Callable[..., None]] = [
    analyze,
    design,
    fit,
    export,
    simulator,
    predict,
    demo,
    reproduce,
]
for command in _COMMANDS:
    app.command()(handle_cli_errors(command))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"bayes-gpua {version('bayes-gpua')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Bayesian discrete choice models with context effects."""
