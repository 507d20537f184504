"""The hierarchical fit to Rieskamp's choices. `pytest -m slow -s` prints the docs' figures."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg

pytestmark = pytest.mark.slow

MODEL = bg.ProspectTheory(tastes=bg.RandomTastes())


@pytest.mark.filterwarnings("ignore:.*Pareto k is above")
def test_rieskamp_converges_and_outperforms_expected_utility(rieskamp):
    models = {"prospect theory": MODEL, "expected utility": bg.ExpectedUtility(tastes=MODEL.tastes)}
    fits = {name: model.fit(rieskamp, seed=1, progress=False) for name, model in models.items()}
    for fit in fits.values():
        print(fit)
        assert not fit.found.sample_stats["diverging"].any()
        assert not fit.notes
    for by in ("choice", "person"):
        table = bg.compare(fits, by=by, draws=1000)
        print(by, table.to_string(), table.attrs["notes"], sep="\n")
        assert table.loc["expected utility", "standing"] == "worse"


def test_recovers_population_and_individual_parameters(rieskamp):
    """Each person's choices are simulated independently of the random-coefficient code."""
    medians = pd.Series(
        {"alpha": 0.8, "loss_aversion": 1.8, "gamma": 0.65, "delta": 0.8, "sensitivity": 5.0}
    )
    log_sds, rng = np.array([0.2, 0.35, 0.25, 0.25, 0.5]), np.random.default_rng(1)
    truth = pd.DataFrame(rng.lognormal(np.log(medians), log_sds, (30, 5)), columns=medians.index)
    unit, counts = MODEL.resolve_defaults(rieskamp).unit, []
    for person, parameters in truth.iterrows():
        tasks = rieskamp.subset(rieskamp.person_of_task == person)
        values = bg.ProspectTheory(unit=unit, **parameters).evaluate(tasks)["value"].to_numpy()
        utility = parameters.sensitivity * values.reshape(-1, 2) + rng.gumbel(
            size=(tasks.n_tasks, 2)
        )
        counts.append(np.eye(2)[utility.argmax(axis=1)].ravel())
    fit = MODEL.fit(rieskamp.with_counts(np.concatenate(counts)), seed=1, progress=False)

    summary = fit.summary().assign(truth=[*medians, *log_sds])
    persons = bg.person_tastes(fit).assign(truth=truth.to_numpy().ravel())
    covered = persons["truth"].between(persons["lower"], persons["upper"])
    correlation = persons.groupby("coefficient")["estimate"].corr(persons["truth"])
    errors = (persons["estimate"] - persons["truth"]) / persons["sd"]
    print(
        summary.to_string(), np.log(truth).std(), covered.sum(), errors.std(), correlation, sep="\n"
    )
    assert not fit.found.sample_stats["diverging"].any()
    assert (abs(summary["estimate"] - summary["truth"]) < 3 * summary["sd"]).all()
    assert covered.mean() > 0.9
    # With 180 choices each, the standardized errors must have about unit spread.
    assert 0.8 < errors.std() < 1.2
    assert correlation.min() > 0.46  # The one-sided critical value at p = 0.005, n = 30.
