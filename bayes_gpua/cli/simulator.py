"""`bayes-gpua simulator`: write the HTML market simulator of a saved fit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bayes_gpua as bg
from bayes_gpua.cli import console
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.output import (
    check_output_paths,
    get_fit_path,
    get_stem,
    require_suffix,
    write_outputs,
)


def simulator(
    fit: Annotated[Path, Argument(help="A saved fit, or analyze's directory for its GP_UA fit.")],
    products: Annotated[
        Path | None, Argument(help="The base case, one row per product. By default, one task's.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The page. By default, FIT-simulator.html.")
    ] = None,
    overwrite: opt.Overwrite = False,
    price: opt.Price = None,
    costs: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=COST",
            help='Unit costs: "base=20", per unit as in "storage=0.01", or by level as in '
            '"size=S=1,L=3". Repeatable.',
        ),
    ] = None,
    rivals: Annotated[str | None, Option(metavar="LIST", help="Other sellers' products.")] = None,
    segments: Annotated[
        str | None, Option(metavar="COLUMN", help="A trait that the model reads.")
    ] = None,
    segment_file: Annotated[
        Path | None, Option(metavar="FILE", help="A table of each person and their segment.")
    ] = None,
    levels: Annotated[
        list[str] | None,
        Option(metavar="NAME=LIST", help='The levels to offer: "price=10,20,30". Repeatable.'),
    ] = None,
    title: Annotated[str, Option(metavar="TEXT", help="The heading.")] = "Market simulator",
    level: opt.Level = 0.95,
    encoding: opt.Encoding = None,
    separator: opt.Separator = None,
    decimal: opt.Decimal = None,
) -> None:
    """Write a market simulator: one HTML file that works offline.

    \b
      bayes-gpua simulator camera-fit.nc products.csv --rivals "Zed,Nova"
        --costs "base=40" --costs "zoom=15"
    """
    from bayes_gpua.cli import simulator_inputs as inputs
    from bayes_gpua.cli.layouts import parse_levels
    from bayes_gpua.report.simulator.base_case import BaseCase, resolve_segments
    from bayes_gpua.report.simulator.page import render_simulator

    opt.reject_options({"segments": segment_file and segments}, "conflicts with --segment-file")
    out = out or Path(f"{get_stem(fit.resolve())}-simulator.html")
    paths = [x for x in (get_fit_path(fit), products, segment_file) if x is not None]
    require_suffix(out, ".html")
    check_output_paths([out], paths, overwrite=overwrite)
    dialect: opt.OptionValues = {"encoding": encoding, "separator": separator, "decimal": decimal}
    offered = {k: parse_levels(x) for k, x in opt.parse_mapping(levels or [], "--levels").items()}

    with console.exit_on_interrupt(), console.show_progress("Computing"):
        loaded_fit = bg.load(paths[0])
        table = inputs.read_products(loaded_fit, products, dialect)
        labels = inputs.find_rivals(loaded_fit, table, opt.parse_list(rivals))
        base = BaseCase.from_fit(
            loaded_fit, table, offered, price, inputs.parse_costs(costs), labels
        )
        members = (
            inputs.read_segments(loaded_fit, segment_file, dialect) if segment_file else segments
        )
        html = render_simulator(base, resolve_segments(loaded_fit, members), title, level)
    check_output_paths([out], paths, overwrite=overwrite)
    write_outputs({out: html.encode()})
    console.print_text(f"Simulator: {out}")
