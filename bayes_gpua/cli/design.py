"""`bayes-gpua design`: generate the design of a conjoint study, and evaluate it."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import bayes_gpua as bg
from bayes_gpua.cli import console
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.output import check_output_paths, require_suffix, write_outputs

Count = partial(Option, metavar="N")
Context = partial(Option, metavar="LIST", rich_help_panel="A design that tests context")


def design(
    levels: Annotated[
        list[str], Option(metavar="NAME=LIST", help='An attribute: "price=10,20,30". Repeatable.')
    ],
    task_count: Annotated[int, Count(help="Tasks per respondent.")] = 12,
    option_count: Annotated[int, Count(help="Products per task.")] = 3,
    version_count: Annotated[int, Count(help="Versions of the questionnaire.")] = 1,
    outside: Annotated[
        bool, Option("--outside", metavar="", help='End each task with a "none" option.')
    ] = False,
    prohibited: Annotated[
        list[str] | None,
        Option(metavar="LIST", help='A combination to exclude: "brand=A,size=S". Repeatable.'),
    ] = None,
    priors: Annotated[Path | None, Option(metavar="FILE", help="A pilot study's fit.")] = None,
    numeric: Annotated[
        str | None, Option(metavar="LIST", help="Attributes to treat as linear.")
    ] = None,
    persons: Annotated[int, Count(help="Respondents, for the standard errors.")] = 300,
    seed: Annotated[int, Count(min=0, help="The random seed.")] = 1,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv or .xlsx file.")] = Path("design.csv"),
    overwrite: opt.Overwrite = False,
    context: Annotated[
        bool, Context("--context", metavar="", help="Separate context from taste, in general.")
    ] = False,
    target: Annotated[str | None, Context(help='For one effect: "brand=A,size=M".')] = None,
    competitor: Annotated[str | None, Context(help="The competitor's levels.")] = None,
    added: Annotated[str | None, Context(help="The added option's levels.")] = None,
) -> None:
    """Generate a D-efficient conjoint design, and print its expected standard errors.

    \b
      bayes-gpua design --levels "brand=Acme,Zed,Nova" --levels "price=10,20,30"
        --task-count 12 --option-count 3 --version-count 50 --outside
    """
    from bayes_gpua.cli.layouts import parse_levels
    from bayes_gpua.io.table_writer import encode_table

    require_suffix(out, ".csv", ".xlsx")
    check_output_paths([out], [], overwrite=overwrite)
    attributes: opt.OptionValues = {
        k: parse_levels(x) for k, x in opt.parse_mapping(levels, "--levels").items()
    }
    if any(isinstance(x, dict) for x in attributes.values()):
        raise bg.ModelError('List the levels without codes, as in --levels "price=10,20,30".')
    roles = {"target": target, "competitor": competitor, "added": added}
    effect = {k: opt.parse_mapping(opt.parse_list(x), f"--{k}") for k, x in roles.items() if x}
    if 0 < len(effect) < len(roles):
        raise bg.ModelError("An effect needs all of --target, --competitor and --added.")

    with console.exit_on_interrupt(), console.show_progress("Searching"):
        settings: opt.OptionValues = {"numeric": opt.parse_list(numeric)}
        settings["priors"] = priors and bg.load(priors)
        table = bg.generate_design(
            attributes,
            task_count=task_count,
            option_count=option_count,
            version_count=version_count,
            outside=outside,
            prohibited=[
                opt.parse_mapping(opt.parse_list(x), "--prohibited") for x in prohibited or ()
            ],
            context=effect or context,
            seed=seed,
            **settings,
        )
        evaluation = bg.evaluate_design(table, persons=persons, **settings)
    check_output_paths([out], [], overwrite=overwrite)
    write_outputs({out: encode_table(table, out.suffix)})
    console.print_text(f"{evaluation!r}\n\nDesign: {out}")
