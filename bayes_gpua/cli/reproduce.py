"""`bayes-gpua reproduce`: run the paper's experiment, and write its tables and figure."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bayes_gpua.cli.console import is_progress_enabled, print_text, stderr
from bayes_gpua.cli.options import OptionValues, parse_list

_DATA_HELP = "Any of pc, speakers, swissmetro and swissmetro-people. By default, all."
_MODELS_HELP = "Any of LinLogit, NpLogit, LinMix, NpMix and GP_UA. By default, all."


def reproduce(
    out: Annotated[
        Path, Option(metavar="DIR", help="The output directory. Existing results are reused.")
    ] = Path("reproduction"),
    data: Annotated[str | None, Option(metavar="LIST", help=_DATA_HELP)] = None,
    models: Annotated[str | None, Option(metavar="LIST", help=_MODELS_HELP)] = None,
    splits: Annotated[int, Option(min=1, max=1000, help="Random 80/20 splits.")] = 20,
    jobs: Annotated[int | None, Option(min=1, help="Processes. By default, one per core.")] = None,
) -> None:
    """Rerun the experiment of Takahashi and Morimura (2015), and check their claims.

    The full experiment takes over an hour of CPU time, mostly for NpMix on Swissmetro.
    After an interruption, the same command resumes.
    """
    from rich.progress import MofNCompleteColumn, Progress

    from bayes_gpua import reproduction
    from bayes_gpua.plots.experiments import create_paper_figure

    selection: OptionValues = {"data": parse_list(data), "models": parse_list(models)}
    csv_path, figure_path = out / "reproduction.csv", out / "reproduction.png"
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    is_hidden = not is_progress_enabled()
    with Progress(*columns, console=stderr, transient=True, disable=is_hidden) as bar:
        task = bar.add_task("Fitting")
        results = reproduction.reproduce(
            csv_path,
            **{argument: names for argument, names in selection.items() if names},
            splits=splits,
            n_jobs=jobs or -1,
            progress=lambda completed, total: bar.update(task, completed=completed, total=total),
        )

    style: OptionValues = {"float_format": "{:.4f}".format, "na_rep": ""}
    summary = reproduction.summarize_results(results)
    print_text(summary.to_string(formatters={"cpu_seconds": "{:.1f}".format}, **style))
    if len(claims := reproduction.evaluate_claims(results)):
        print_text("\nGP_UA's lead over each baseline. A lead within the 95% margin is a tie.")
        print_text(claims.to_string(index=False, **style))
    create_paper_figure(results).savefig(figure_path, dpi=110)
    print_text(f"\nWrote {csv_path} and {figure_path}.")
