"""Two stated-preference surveys that other choice software uses as its examples."""

import pandas as pd

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.datasets.downloads import fetch


def swissmetro(*, biogeme_sample: bool = False, persons: bool = True) -> ChoiceData:
    """Load 10,719 choices of train, swissmetro or car (Bierlaire, Axhausen and Abay, 2001).

    The attributes are `cost` (CHF), `time` and `headway` (minutes) and `seats` (1 for airline
    seats). Train and Swissmetro cost nothing for holders of the annual pass, `ga`. The car's
    headway, and the seats of car and train, are 0. The other columns describe the person and the
    trip, under the source's names in lower case.

    Args:
        biogeme_sample: Keep only commuting and business trips, the 6,768 tasks in Biogeme's
            examples.
        persons: Whether to identify respondents. With `False`, the tasks are independent.

    Returns:
        The choices, with the option labels in the column `mode`.

    Raises:
        BayesGpuaError: If the source file cannot be downloaded or fails its checksum.
    """
    wide = pd.read_csv(fetch("swissmetro.csv.gz")).rename(columns=str.lower)
    wide = wide[wide["choice"] != 0]
    if biogeme_sample:
        wide = wide[wide["purpose"].isin([1, 3])]
    wide.loc[wide["ga"] == 1, ["train_co", "sm_co"]] = 0
    return ChoiceData.from_wide(
        wide,
        options={1: "train", 2: "swissmetro", 3: "car"},
        option="mode",
        choice="choice",
        person="id" if persons else None,
        available=["train_av", "sm_av", "car_av"],
        attributes={
            "cost": ["train_co", "sm_co", "car_co"],
            "time": ["train_tt", "sm_tt", "car_tt"],
            "headway": ["train_he", "sm_he", None],
            "seats": [None, "sm_seats", None],
        },
        fill=0,
    )


def electricity() -> ChoiceData:
    """Load choices among four electricity suppliers, from Kenneth Train's survey as in R's mlogit.

    The attributes are `pf` (fixed price, cents a kWh), `cl` (contract length, years), and flags
    for a local (`loc`) or well-known (`wk`) company and for time-of-day (`tod`) or seasonal
    (`seas`) rates.

    Returns:
        Panel data with 4,308 choices by 361 people.

    Raises:
        BayesGpuaError: If the source file cannot be downloaded or fails its checksum.
    """
    long = pd.read_csv(fetch("electricity.csv.gz"))
    return ChoiceData.from_long(long, task="chid", option="alt", choice="choice", person="id")
