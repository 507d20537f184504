"""`bayes-gpua export`: write each person's part-worths from a saved fit."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import bayes_gpua as bg
from bayes_gpua.cli import console
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.output import check_output_paths, get_stem, require_suffix, write_outputs


def export(
    fit: Annotated[Path, Argument(help="A saved fit of a mixed or latent class logit.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help=".csv or .xlsx. By default, FIT-part-worths.csv.")
    ] = None,
    overwrite: opt.Overwrite = False,
    scale: Annotated[
        Literal["raw", "zero-centered"],
        Option(metavar="NAME", help="raw (log odds), or zero-centered (differences)."),
    ] = "raw",
    group: Annotated[str | None, Option(metavar="LABEL", help="The product category.")] = None,
) -> None:
    """Export each person's part-worths, root likelihood and segment.

    \b
      bayes-gpua export camera-fit.nc --out part-worths.xlsx
    """
    from bayes_gpua.io.table_writer import encode_table
    from bayes_gpua.io.tables import require_label_indices

    out = out or Path(f"{get_stem(fit)}-part-worths.csv")
    require_suffix(out, ".csv", ".xlsx")
    check_output_paths([out], [fit], overwrite=overwrite)
    with console.exit_on_interrupt(), console.show_progress("Computing"):
        loaded_fit = bg.load(fit)
        groups = getattr(loaded_fit.data, "groups", None)
        if group is not None and groups is not None:
            group = groups[require_label_indices([group], groups, "There is no group")[0]]
        table = bg.export_part_worths(loaded_fit, scale=scale, group=group)
    check_output_paths([out], [fit], overwrite=overwrite)
    write_outputs({out: encode_table(table, out.suffix)})
    console.print_text(f"Wrote the part-worths of {len(table):,} persons to {out}")
