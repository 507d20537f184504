"""`bayes-gpua analyze`: read a file of choices, and write a report and the fits."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bayes_gpua as bg
from bayes_gpua.cli import console
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.option_groups import DataOptions, FitOptions
from bayes_gpua.cli.options import Fitting, OptionValues
from bayes_gpua.cli.output import check_output_paths, get_fit_filename, get_stem, write_outputs
from bayes_gpua.messages import format_for_cli

REPORT_FILENAME = "report.html"


@opt.expand_option_groups
def analyze(
    file: Annotated[Path, Argument(help="The choices: CSV, TSV, Excel, Parquet, Stata or SPSS.")],
    formula: opt.Formula = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output directory. By default, FILE-analysis.")
    ] = None,
    overwrite: opt.Overwrite = False,
    effect: Annotated[
        str | None, Option(metavar="LIST", help='The effect to report: "target,competitor,added".')
    ] = None,
    price: opt.Price = None,
    level: opt.Level = 0.95,
    *,
    data_options: DataOptions,
    fit_options: FitOptions,
    refit: Annotated[
        bool, Fitting("--refit", metavar="", help="Refit where LOO is unreliable.")
    ] = False,
) -> None:
    """Test choice data for context effects. Write a report and save the fits.

    \b
    Long format, with one row per offered option:
      bayes-gpua analyze plans.csv --formula "price + storage"
        --task task --option plan --choice chosen --person customer
    Wide format, with one row per task and columns such as cost_bus and cost_car:
      bayes-gpua analyze trips.csv --formula "cost + time"
        --options "bus,car,train" --choice mode
    A conjoint survey's design and responses:
      bayes-gpua analyze responses.csv --formula "brand + price"
        --design design.csv --levels "price=10,25,40" --outside none
    A Sawtooth single-CSV or .cho file, or a Qualtrics export with embedded attributes:
      bayes-gpua analyze survey.csv --formula "brand + price"
    """
    from bayes_gpua.analysis.model_sequence import BUILT_IN_MODEL_NAMES
    from bayes_gpua.cli import layouts
    from bayes_gpua.report import content, page
    from bayes_gpua.results.fit import serialize_fit

    settings: OptionValues = {**vars(fit_options), "level": level, "refit": refit}
    directory = out or Path(f"{get_stem(file)}-analysis")
    filenames = [REPORT_FILENAME, *map(get_fit_filename, BUILT_IN_MODEL_NAMES)]
    outputs, inputs = [directory / x for x in filenames], data_options.list_inputs(file)
    check_output_paths(outputs, inputs, overwrite=overwrite)

    with console.exit_on_interrupt():
        with console.show_progress("Reading"):
            data = layouts.read_choices(file, data_options)
        if not formula:
            raise layouts.build_missing_formula_error(data)
        if price is not None:
            layouts.require_price_column(price, formula, data)
        settings["effect"] = layouts.parse_effect(effect, data) if effect else None
        # NUTS shows its own progress bars.
        with console.show_progress("Fitting and checking", enabled=fit_options.method != "nuts"):
            analysis = bg.analyze(data, formula, progress=console.is_progress_enabled(), **settings)

    flags = console.get_flags(analyze)
    with console.show_progress("Writing"):
        html = page.render_report(analysis, file.name, price, lambda x: format_for_cli(x, flags))
        fits = {directory / get_fit_filename(k): serialize_fit(x) for k, x in analysis.fits.items()}
        check_output_paths(outputs, inputs, overwrite=overwrite)
        write_outputs({directory / REPORT_FILENAME: html.encode(), **fits})
    # A stale fit from an earlier run would be mistaken for one of this run.
    for name in set(BUILT_IN_MODEL_NAMES) - set(analysis.fits):
        (directory / get_fit_filename(name)).unlink(missing_ok=True)

    console.print_text(analysis.headline, style="bold")
    for sentence in [*content.describe_effect(analysis), *analysis.reasons]:
        console.print_text(f"- {format_for_cli(sentence, flags)}")
    if recommendation := analysis.recommendation:
        path = directory / get_fit_filename(recommendation.name)
        console.print_text(f"\n{recommendation.text} Its fit is {path}")
    for caution in analysis.cautions:
        warnings.warn(caution, bg.FitWarning, stacklevel=1)
    fit_filenames = ", ".join(map(get_fit_filename, analysis.fits))
    console.print_text(f"\nReport: {directory / REPORT_FILENAME}")
    console.print_text(f"Fits, for bayes-gpua predict: {fit_filenames} in {directory}")
