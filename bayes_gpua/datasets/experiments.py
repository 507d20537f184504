"""Laboratory experiments on context effects.

The `effect` and `role` columns of `noguchi` and `molter` record what each task was designed to
show. Use them to interpret results: as attributes, they would leak the outcome.
"""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.datasets.downloads import fetch

# The source does not give each attribute's preferred direction. These are model-labelled.
_LOWER_IS_BETTER = [
    *["Accuracy", "Commute", "Consumption", "Cost", "Crimes", "Fee", "Noise", "Price"],
    *["Repair rate", "Study hours", "Weight"],
]
_FEWER_CALORIES_ARE_BETTER = "attraction3"  # A drink. In compromise5 they are calories burnt.


def pc() -> ChoiceData:
    """Load 1,088 choices of a portable PC, by `cpu` (MHz) and `memory` (MB).

    This is a compromise-effect experiment of Kivetz, Netzer and Srinivasan (2004), with the counts
    that Takahashi and Morimura (2015, Table 1) reconstructed from the published shares. Each
    person made one choice among three adjacent options out of five, A to E.

    Returns:
        Aggregate counts for the choice sets ABC, BCD and CDE.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.datasets.pc().tasks.tolist()
        ['ABC', 'BCD', 'CDE']
    """
    return _build_kivetz_data(
        {"cpu": [250, 300, 350, 400, 450], "memory": [192, 160, 128, 96, 64]},
        {"ABC": [36, 176, 144], "BCD": [56, 177, 115], "CDE": [94, 181, 109]},
    )


def speakers() -> ChoiceData:
    """Load 972 choices of speakers, by `power` (W) and `price` (USD).

    The source and the design are those of `pc`.

    Returns:
        Aggregate counts for the choice sets ABC, BCD and CDE.
    """
    return _build_kivetz_data(
        {"power": [50, 75, 100, 125, 150], "price": [100, 130, 160, 190, 220]},
        {"ABC": [45, 135, 145], "BCD": [58, 137, 111], "CDE": [95, 155, 91]},
    )


def _build_kivetz_data(levels: dict[str, list[int]], counts: dict[str, list[int]]) -> ChoiceData:
    options = pd.DataFrame(levels, index=list("ABCDE"))
    rows = [
        {"set": choice_set, "option": option, **options.loc[option], "count": count}
        for choice_set, set_counts in counts.items()
        for option, count in zip(choice_set, set_counts, strict=True)
    ]
    return ChoiceData.from_long(rows, task="set", option="option", count="count")


def noguchi(*, group: bool = False) -> ChoiceData:
    """Load 2,790 choices by 93 people among 30 products (Noguchi and Stewart, 2014; CC BY 4.0).

    `x1` and `x2` put every product on one scale, with option A at (1, 0), B at (0, 1) and higher
    better. `attr1` and `attr2` are the same attributes as shown, with their `_name` and `_sign`
    (-1 where lower is better). The screening trials are excluded.

    Args:
        group: Make each `product` a group, as a fit to `attr1` and `attr2` requires.

    Returns:
        Panel data, with `effect` and `role` columns for interpreting results.

    Raises:
        BayesGpuaError: If the source file cannot be downloaded or fails its checksum.
    """
    uri = f"{fetch('noguchi2014.sqlite3').resolve().as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as source:
        trials, options, people = (
            pd.read_sql(f"SELECT * FROM {table}", source)
            for table in ("trial", "choiceset", "participant")
        )
    trials["subject"] = pd.factorize(trials["participant_id"], sort=True)[0] + 1
    trials = _label_products(trials).merge(people).rename(columns={"trial_number": "trial"})
    trials["engaged"] = (trials["engaged"] == "yes").astype(int)

    # The source codes the third option by the target that it favours. Its label instead names
    # the option that it resembles, which in similarity trials is the other one.
    third = trials["third_alternative"].replace({"Sa": "Sb", "Sb": "Sa"})
    trials["target"] = trials["third_alternative"].str[-1].str.upper()
    shown = [trials.assign(option=option) for option in ("A", "B", third)]
    long = pd.concat(shown).sort_values(["subject", "trial", "option"])
    long = long.merge(_build_attribute_table(_label_products(options)), on=["product", "option"])
    long["chosen"] = long["choice"] == long["option"]
    long["role"] = _assign_roles(long["option"], long["target"])
    columns = ["subject", "trial", "option", "x1", "x2", "chosen", "effect", "role", "product"]
    columns += [f"attr{k}{part}" for k in (1, 2) for part in ("_name", "", "_sign")]
    long, product = long[[*columns, "engaged"]], "product" if group else None
    return ChoiceData.from_long(
        long, task="trial", option="option", choice="chosen", person="subject", group=product
    )


def molter() -> ChoiceData:
    """Load 9,000 choices by 40 people among three gambles (Molter et al., 2022).

    Each gamble pays the amount `m` with probability `p`. In the "filler" tasks, which were not
    designed to show an effect, every option's `role` is "filler".

    Returns:
        Panel data, with `effect` and `role` columns for interpreting results.

    Raises:
        BayesGpuaError: If the source file cannot be downloaded or fails its checksum.
    """
    wide = pd.read_csv(fetch("molter2022_trials.csv"))
    for option in "ABC":
        role = _assign_roles(pd.Series(option, index=wide.index), wide["target"])
        wide[f"role_{option}"] = np.where(wide["effect"] == "filler", "filler", role)
    columns = [
        "subject",
        "block",
        "trial",
        "effect",
        "choice",
    ]
    columns += [f"{name}{option}" for name in ("p", "m", "role_") for option in "ABC"]
    return ChoiceData.from_wide(
        wide[columns], options=list("ABC"), choice="choice", task="trial", person="subject"
    )


def _assign_roles(option: pd.Series, target: pd.Series) -> np.ndarray:
    return np.select([option == target, option.isin(["A", "B"])], ["target", "competitor"], "decoy")


def _label_products(table: pd.DataFrame) -> pd.DataFrame:
    table = table.rename(columns={"choice_type": "effect"})
    table = table[table["effect"].isin(["attraction", "compromise", "similarity"])]
    return table.assign(product=table["effect"] + table["choiceset_id"].astype(str))


def _build_attribute_table(options: pd.DataFrame) -> pd.DataFrame:
    """Return one row per product and option. Attribute 1 is the one on which A beats B."""
    value = options["value"].str.extract(r"([\d.]+)", expand=False).astype(float)
    is_negative = options["attribute"].isin(_LOWER_IS_BETTER) | (
        (options["attribute"] == "Calories") & (options["product"] == _FEWER_CALORIES_ARE_BETTER)
    )
    sign = pd.Series(np.where(is_negative, -1, 1), index=options.index)
    score, keys = sign * value, [options["product"], options["attribute"]]
    a, b = (score.where(options["alternative"] == x).groupby(keys).transform("max") for x in "AB")
    table = pd.DataFrame(
        {
            "product": options["product"],
            "option": options["alternative"],
            "k": np.where(a > b, 1, 2),
            "x{}": (score - np.minimum(a, b)) / abs(a - b),
            "attr{}": value,
            "attr{}_name": options["attribute"],
            "attr{}_sign": sign,
        }
    )
    table = table.set_index(["product", "option", "k"]).unstack("k")
    table.columns = [name.format(k) for name, k in table.columns]
    return table.reset_index()
