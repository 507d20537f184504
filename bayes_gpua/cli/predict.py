"""`bayes-gpua predict`: predict shares, with intervals, from a saved fit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bayes_gpua as bg
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.analyze import analyze
from bayes_gpua.cli.console import exit_on_interrupt, get_flags, print_text, show_progress
from bayes_gpua.cli.output import check_output_paths, get_fit_path, write_outputs


def predict(
    fit: Annotated[Path, Argument(help="A saved fit, or analyze's directory for its GP_UA fit.")],
    scenarios: Annotated[Path, Argument(help="Choice sets, with the training data's columns.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV file. By default the shares are printed.")
    ] = None,
    overwrite: opt.Overwrite = False,
    level: opt.Level = 0.95,
    new_people: Annotated[
        bool, Option("--new-people", metavar="", help="Ignore the individual-level coefficients.")
    ] = False,
    options: opt.Options = None,
    attributes: opt.Attributes = None,
    fill: opt.Fill = None,
    available: Annotated[
        str | None, opt.Wide(help='The availability columns: "bus=has_stop,car=has_car".')
    ] = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    separator: opt.Separator = None,
    decimal: opt.Decimal = None,
    header_row: opt.HeaderRow = None,
    text: opt.Text = None,
) -> None:
    """Predict each option's share, with an interval, in new choice sets.

    \b
      bayes-gpua predict plans-analysis next-year.csv --out shares.csv

    SCENARIOS has one row per option, with attribute values instead of level codes. Without
    a task column, the whole file is one choice set. For a fit to rankings, the share is the
    probability of being ranked first.
    """
    from bayes_gpua.cli import shares
    from bayes_gpua.io.table_writer import encode_table

    wide: opt.OptionValues = {"attributes": attributes, "fill": fill, "available": available}
    opt.reject_options({} if options else wide, "needs --options")
    fit_path = get_fit_path(fit)
    if out is not None:
        if out.suffix.lower() != ".csv":
            raise bg.BayesGpuaError(f"--out is written as CSV. Name it {out.stem or 'shares'}.csv.")
        check_output_paths([out], [fit_path, scenarios], overwrite=overwrite)
    dialect: opt.OptionValues = {"sheet": sheet, "encoding": encoding, "separator": separator}
    dialect |= {"decimal": decimal, "header_row": header_row}

    with exit_on_interrupt():
        with show_progress("Reading"):
            loaded_fit = bg.load(fit_path)
            table = shares.read_scenarios(loaded_fit, scenarios, opt.parse_list(text), dialect)
            if options:
                layout = opt.parse_wide_layout(options, attributes, fill)
                layout["available"] = opt.parse_column_or_mapping(available)
                table = shares.convert_wide_to_long(loaded_fit, table, layout)
            data = shares.build_scenarios(loaded_fit, table)
        with show_progress("Predicting"):
            result = loaded_fit.predict(data, level=level, new_people=new_people)
            shares.emit_prediction_warnings(loaded_fit, data, get_flags(analyze))

    if out is None:
        shares.print_shares(result, level)
        return
    check_output_paths([out], [fit_path, scenarios], overwrite=overwrite)
    write_outputs({out: encode_table(result, out.suffix)})
    print_text(f"Wrote {len(result):,} shares to {out}")
