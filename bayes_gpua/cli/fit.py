"""`bayes-gpua fit`: read a file of choices, fit one model and save it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import bayes_gpua as bg
from bayes_gpua.cli import console
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.option_groups import DataOptions, FitOptions
from bayes_gpua.cli.output import check_output_paths, get_stem, require_suffix, write_outputs
from bayes_gpua.errors import escape_control_characters

_MODEL_CLASS_NAMES = {
    "mixed-logit": "MixedLogit",
    "logit": "Logit",
    "gpua": "GPUA",
    "multi-scale-gpua": "MultiScaleGPUA",
    "context-logit": "ContextLogit",
    "contextual-concavity": "ContextualConcavity",
    "random-regret": "RandomRegret",
}


@opt.expand_option_groups
def fit(
    file: Annotated[Path, Argument(help="The choices: CSV, TSV, Excel, Parquet, Stata or SPSS.")],
    formula: opt.Formula = None,
    model: Annotated[
        Literal[*_MODEL_CLASS_NAMES] | None,  # type: ignore[valid-type]
        Option(
            metavar="NAME",
            help=f"{', '.join(_MODEL_CLASS_NAMES)}. By default, mixed-logit (hierarchical Bayes) "
            "if persons chose more than once, and otherwise logit.",
        ),
    ] = None,
    constraints: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=RULE",
            help='For every person: "price=decreasing", increasing, positive, negative, or levels '
            'from worst to best, as in "size=S,M,L". Repeatable.',
        ),
    ] = None,
    classes: Annotated[
        int | None, Option(metavar="N", help="Latent classes, instead of random coefficients.")
    ] = None,
    correlated: Annotated[
        bool, Option("--correlated", metavar="", help="Use correlated random coefficients.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The saved fit. By default, FILE-fit.nc.")
    ] = None,
    overwrite: opt.Overwrite = False,
    *,
    data_options: DataOptions,
    fit_options: FitOptions,
) -> None:
    """Fit one model, print its summary, and save it for export, simulator and predict.

    \b
      bayes-gpua fit camera.csv --formula "brand + zoom + price"
        --task task --option option --choice chosen --person person --outside none

    FILE may have any layout that analyze reads.
    """
    from bayes_gpua.cli import layouts
    from bayes_gpua.results.fit import serialize_fit

    out, inputs = out or Path(f"{get_stem(file)}-fit.nc"), data_options.list_inputs(file)
    require_suffix(out, ".nc")
    check_output_paths([out], inputs, overwrite=overwrite)
    rules = opt.parse_mapping(constraints or [], "--constraints")
    settings: dict[str, Any] = {
        "constraints": {k: layouts.parse_levels(x) if "," in x else x for k, x in rules.items()}
    }
    if classes is not None:
        if correlated or model == "mixed-logit":
            option = "--correlated" if correlated else "--model mixed-logit"
            raise bg.ModelError(f"--classes replaces random coefficients. Omit {option}.")
        model, settings["tastes"] = model or "logit", bg.LatentClasses(classes)
    elif correlated:
        settings["tastes"] = bg.RandomTastes(correlated=True)

    with console.exit_on_interrupt():
        with console.show_progress("Reading"):
            data = layouts.read_choices(file, data_options)
        if not formula:
            raise layouts.build_missing_formula_error(data)
        default_model = "mixed-logit" if data.is_panel else "logit"
        model_class = getattr(bg, _MODEL_CLASS_NAMES[model or default_model])
        with console.show_progress("Fitting", enabled=fit_options.method != "nuts"):
            result = model_class(formula, **settings).fit(
                data, progress=console.is_progress_enabled(), **vars(fit_options)
            )
    check_output_paths([out], inputs, overwrite=overwrite)
    write_outputs({out: serialize_fit(result)})
    summary = result.summary().dropna(axis="columns", how="all")
    summary = summary.rename(index=escape_control_characters)
    console.print_text(summary.to_string(float_format="{:.4g}".format))
    console.print_text(f"\nFit: {out}")
