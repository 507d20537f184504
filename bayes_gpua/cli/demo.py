"""`bayes-gpua demo`: the compromise effect in real data."""

import warnings
from typing import Annotated

import typer

import bayes_gpua as bg
from bayes_gpua.cli.console import get_flags, is_progress_enabled, stdout
from bayes_gpua.messages import format_for_cli


def demo(seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 1) -> None:
    """Fit GP_UA to 1,088 choices of a PC, and show the compromise effect."""
    from rich.table import Table

    data = bg.datasets.pc()
    stdout.print(
        f"{data.n_choices:,} people each chose one of three PCs (Kivetz, Netzer and Srinivasan, "
        "2004). From A to E, the processor gets faster and the memory smaller.\n"
        "Fitting GP_UA by NUTS, with η and ξ learned. The first run also compiles the model."
    )
    with warnings.catch_warnings(action="ignore", category=bg.FitWarning):
        gpua = bg.GPUA("cpu + memory").fit(data, seed=seed, progress=is_progress_enabled())
        logit = bg.Logit("cpu + memory").fit(data, method="map", seed=seed)

    shares = gpua.predict()
    shares["observed"] = data.counts / data.frame.groupby("set")["count"].transform("sum")
    shares["logit"] = logit.predict()["probability"]
    table = Table("Offered", "PC", "Observed", "GP_UA", "95% interval", "Logit")
    for _, task in shares.groupby("task"):
        for row in task.itertuples():
            values = f"{row.observed:.1%}", f"{row.probability:.1%}"
            interval = f"{row.lower:.1%} to {row.upper:.1%}"
            table.add_row(row.task, row.option, *values, interval, f"{row.logit:.1%}")
        table.add_section()
    stdout.print(table)

    effect = bg.context_effect(gpua, target="C", competitor="B", added="D")
    stdout.print("\nThe compromise effect: adding D makes C the middle option. A logit gives 0.")
    stdout.print(repr(effect))
    stdout.print(f"Context strength: {bg.context_strength(gpua)}")
    for note in gpua.notes:
        stdout.print(f"\nNote: {format_for_cli(note.text, get_flags(demo))}")
