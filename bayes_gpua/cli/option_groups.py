"""The options for reading and fitting choices, which `analyze` and `fit` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bayes_gpua.cli import options as opt
from bayes_gpua.cli.options import Column, Design, Fitting, OptionValues


@dataclass(frozen=True)
class DataOptions:
    """The rows, layout and dialect of a file of choices."""

    where: Annotated[
        str | None, Option(metavar="CONDITION", help='The rows of FILE to keep: "CHOICE != 0".')
    ] = None
    task: Annotated[str | None, Column(help="Identifies the choice situation.")] = None
    option: Annotated[str | None, Column(help="Labels the options. By default, 1, 2, ...")] = None
    choice: Annotated[str | None, Column(help="Flags or names the chosen option.")] = None
    count: Annotated[str | None, Column(help="Choices per option, instead of --choice.")] = None
    person: Annotated[str | None, Column(help="Identifies the person. Needed for panels.")] = None
    available: Annotated[str | None, Column(help="Flags the available options.")] = None
    phantom: Annotated[str | None, Column(help="Flags options shown but not selectable.")] = None
    group: Annotated[str | None, Column(help="The task's product category.")] = None
    weight: Annotated[str | None, Column(help="A survey weight.")] = None
    outside: Annotated[
        str | None, Column(metavar="LABEL", help='The label of the outside ("none") option.')
    ] = None
    options: opt.Options = None
    attributes: opt.Attributes = None
    fill: opt.Fill = None
    design: Annotated[
        Path | None, Design(metavar="FILE", help="The design. FILE then contains the responses.")
    ] = None
    design_sheet: Annotated[str | None, Design(metavar="NAME", help="The design's sheet.")] = None
    levels: Annotated[
        list[str] | None,
        Design(metavar="NAME=LIST", help='The levels coded 1, 2, ...: "price=10,25". Repeatable.'),
    ] = None
    numeric: Annotated[str | None, Design(help="Attributes stored as values, not codes.")] = None
    skipped: Annotated[str | None, Design(help="Codes that mean no response.")] = None
    holdouts: Annotated[
        Literal["include", "exclude"] | None,
        Design(metavar="MODE", help="include (the default) or exclude the fixed tasks."),
    ] = None
    keys: Annotated[str | None, Design(help="The version, task and concept columns.")] = None
    version: Annotated[
        str | None, Design(metavar="COLUMN", help="Each respondent's design version.")
    ] = None
    choices: Annotated[str | None, Design(help="The response columns, in task order.")] = None
    fixed: Annotated[str | None, Design(help="The response columns of the fixed tasks.")] = None
    dual_response: Annotated[
        str | None, Design(help='Each response\'s "would you buy it?" column: "q1=buy1,q2=buy2".')
    ] = None
    sheet: opt.Sheet = None
    encoding: opt.Encoding = None
    separator: opt.Separator = None
    decimal: opt.Decimal = None
    header_row: opt.HeaderRow = None
    text: opt.Text = None

    def __post_init__(self) -> None:
        sheet = self.get_values("design_sheet")
        opt.reject_options(self.wide if self.design else {}, "cannot be combined with --design")
        opt.reject_options({} if self.design else sheet, "needs --design")
        opt.reject_options(self.survey if self.options else {}, "needs --design")
        opt.reject_options({} if self.options else self.wide, "needs --options")

    def get_values(self, *names: str) -> OptionValues:
        return {name: getattr(self, name) for name in names}

    @property
    def roles(self) -> OptionValues:
        names = "task", "option", "choice", "count", "person", "available", "phantom", "group"
        return self.get_values(*names, "weight", "outside")

    @property
    def wide(self) -> OptionValues:
        return self.get_values("options", "attributes", "fill")

    @property
    def survey(self) -> OptionValues:
        names = "levels", "numeric", "skipped", "holdouts", "keys", "version", "choices", "fixed"
        return self.get_values(*names, "dual_response")

    def list_inputs(self, file: Path) -> list[Path]:
        return [file, self.design] if self.design else [file]


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Model.fit`."""

    method: Annotated[
        Literal["nuts", "laplace", "map"],
        Fitting(metavar="NAME", help="nuts; map (the posterior mode); laplace (map, reweighted)."),
    ] = "nuts"
    seed: Annotated[int, Fitting(min=0, help="The random seed.")] = 1
    draws: Annotated[int | None, Fitting(help="Posterior draws per chain.")] = None
    tune: Annotated[int | None, Fitting(help="Tuning steps per chain.")] = None
    cores: Annotated[int | None, Fitting(help="Chains to run in parallel.")] = None
    target_accept: Annotated[
        float | None, Fitting(metavar="P", help="NUTS acceptance rate. Higher avoids divergences.")
    ] = None
