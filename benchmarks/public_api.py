"""The time and peak memory of every public function and command, on small and large inputs."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt

import bayes_gpua as bg
from harness import build_choice_data, measure_call, run_cases, simulate_choices

MAP = {"method": "map", "seed": 1}


def time_call(function, *arguments, **settings):
    return measure_call(function.__name__, partial(function, *arguments, **settings))


def time_plot(plot, *arguments):
    plt.close(time_call(plot, *arguments).figure)


def simulate_ragged_choices(task_count, max_option_count, attribute_count, **kwargs):
    sizes = np.random.default_rng(1).integers(2, max_option_count + 1, task_count)
    return simulate_choices(sizes, attribute_count, seed=1, **kwargs)


def time_fits(task_count, max_option_count, attribute_count):
    frame, formula = simulate_ragged_choices(
        task_count, max_option_count, attribute_count, tasks_per_person=10
    )
    data = build_choice_data(frame)
    models = {
        "Logit": bg.Logit(formula),
        "MixedLogit": bg.MixedLogit(formula),
        "Logit, 3 latent classes": bg.Logit(formula, tastes=bg.LatentClasses(3)),
        "NestedLogit": bg.NestedLogit(formula, nests={"first": [0, 1]}),
        "GPUA, no tastes": bg.GPUA(formula, tastes=None),
        "GPUA, Fourier, no tastes": bg.GPUA(formula, features=bg.Fourier(), tastes=None),
        "GPUA": bg.GPUA(formula),
        "MultiScaleGPUA, no tastes": bg.MultiScaleGPUA(formula, tastes=None),
        "ContextLogit": bg.ContextLogit(formula),
        "RandomRegret": bg.RandomRegret(formula),
        "ContextualConcavity": bg.ContextualConcavity(formula),
        "CDM": bg.CDM(formula),
    }
    result = {x: measure_call(f'{x} by "map"', partial(models[x].fit, data, **MAP)) for x in models}
    time_call(bg.person_tastes, result["MixedLogit"])
    time_plot(bg.plot_person_tastes, result["MixedLogit"], "w[x0]")
    time_call(bg.effects_by_distance, result["MultiScaleGPUA, no tastes"])
    time_plot(bg.plot_effects_by_distance, result["MultiScaleGPUA, no tastes"])
    grouped = build_choice_data(frame.assign(group=frame["person"] % 4), group="group")
    time_call(bg.group_summary, bg.Logit(formula).fit(grouped, **MAP))
    for method in ("laplace", "nuts"):
        fit = partial(models["Logit"].fit, data, method=method, seed=1, progress=False)
        measure_call(f'Logit by "{method}"', fit)


def time_functions(task_count, max_option_count, attribute_count, directory):
    frame, formula = simulate_ragged_choices(task_count, max_option_count, attribute_count)
    frame.to_csv(directory / "choices.csv", index=False)
    time_call(bg.read_table, directory / "choices.csv")
    data = measure_call("ChoiceData.from_long", partial(build_choice_data, frame))
    model = bg.GPUA(formula)
    fit, logit = model.fit(data, **MAP), bg.Logit(formula).fit(data, **MAP)
    time_call(model.build, data)
    time_call(model.simulate, data, seed=1)
    for function in (bg.Fit.summary, bg.Fit.predict, bg.Fit.score, bg.loo, bg.waic):
        time_call(function, fit)
    time_call(fit.save, directory / "fit.nc")
    time_call(bg.load, directory / "fit.nc")
    time_call(bg.context_strength, fit)
    time_call(bg.cross_validate, logit.model, data, method="map")
    time_call(bg.target_shares, fit, target=0, competitor=1)
    measure_call("plot_target_shares", lambda: bg.plot_target_shares(fit, target=0, competitor=1))
    time_call(bg.perceived_utility, fit, "x0")
    time_plot(bg.plot_utility, fit, "x0")
    time_call(bg.Fit.to_arviz, logit)
    paper = bg.GPUA(formula, features=bg.Linear(), eta=0.1, xi=0.1, c=1)
    search = bg.GridSearch(paper, {"c": [0.1, 1, 10], "eta": [0.01, 0.1], "xi": [0.1, 1]})
    measure_call("GridSearch of 12 settings", partial(search.scores, data))

    names = formula.split(" + ")
    options = frame[names][:12].set_axis(list("abcdefghijkl")).assign(margin=np.arange(12.0))
    three, price = options[:3], {"price": names[0]}
    pair, revenue_settings = (
        {"target": "a", "competitor": "b"},
        {"outside_share": 0.3, "margin": "margin"},
    )
    bounds = dict.fromkeys(names[:2], (-1, 1))
    results_by_plot = {
        bg.plot_compare: time_call(bg.compare, {"GP_UA": fit, "logit": logit}),
        bg.plot_ppc: time_call(bg.ppc, fit),
        bg.plot_context_effect: time_call(bg.context_effect, fit, three, **pair, added="c"),
        bg.plot_what_if: time_call(bg.what_if, fit, three, drop="c"),
        bg.plot_decoy_map: time_call(bg.decoy_map, fit, three[:2], **pair, x=names[0], y=names[1]),
        bg.plot_best_decoy: time_call(bg.best_decoy, fit, three[:2], **pair, bounds=bounds),
        bg.plot_line_ups: time_call(bg.best_line_up, fit, options, k=3, **revenue_settings),
        bg.plot_price_curve: time_call(
            bg.price_curve, fit, three, target="a", **price, **revenue_settings
        ),
        bg.plot_elasticities: time_call(bg.elasticities, fit, three, **price),
        bg.plot_willingness_to_pay: time_call(
            bg.willingness_to_pay, fit, three, target="a", **price
        ),
        bg.plot_part_worths: time_call(bg.part_worths, fit),
        bg.plot_importances: time_call(bg.importances, fit),
    }
    time_call(
        bg.revenue,
        fit,
        options,
        line_ups={"one": ["a", "b"], "other": ["c", "d"]},
        **revenue_settings,
    )
    measure_call(
        "a plot of each of those",
        lambda: [plt.close(f(x).figure) for f, x in results_by_plot.items()],
    )
    time_call(bg.report_html, time_call(bg.analyze, data, formula, **MAP, progress=False))

    command = Path(sys.executable).with_name("bayes-gpua")
    roles = [f"--{x}" for x in ("task=task", "option=option", "choice=chosen", "method=map")]
    for args in (
        ["analyze", "choices.csv", "--formula", formula, *roles, "--out=analysis"],
        ["predict", "analysis", "choices.csv", "--out", "shares.csv"],
    ):
        run = partial(
            subprocess.run, [command, *args], cwd=directory, check=True, capture_output=True
        )
        measure_call(f"bayes-gpua {args[0]}", run)


def time_rankings(ranking_count, item_count, directory):
    rng = np.random.default_rng(1)
    orders = np.argsort(
        np.linspace(0, 3, item_count) - rng.gumbel(size=(ranking_count, item_count))
    )
    data = time_call(bg.RankingData.from_orders, orders.tolist())
    lines = [f"# ALTERNATIVE NAME {item + 1}: item {item}" for item in range(item_count)]
    lines += [f"1: {','.join(map(str, order))}" for order in orders + 1]
    (directory / "orders.soc").write_text("\n".join(lines))
    time_call(bg.read_preflib, directory / "orders.soc")
    for model in (bg.Mallows(), bg.Thurstone(), bg.PlackettLuce()):
        fit = measure_call(f'{type(model).__name__} by "map"', partial(model.fit, data, **MAP))
    for function in (bg.consensus, bg.probability_best, bg.decide, bg.loo, bg.ppc):
        time_call(function, fit)
    time_plot(bg.plot_consensus, fit)
    time_call(bg.probability_beats, fit, 0, 1)
    time_call(bg.kemeny, data)


def time_lotteries(task_count):
    rng, rows = np.random.default_rng(1), np.arange(4 * task_count)
    probability = rng.uniform(0.05, 0.95, 2 * task_count)
    table = pd.DataFrame({"task": rows // 4, "option": rows // 2 % 2})
    table = table.assign(
        x=rng.uniform(-50, 100, len(rows)), p=np.c_[probability, 1 - probability].ravel()
    )
    roles = {"task": "task", "option": "option", "outcome": "x", "probability": "p"}
    tasks = time_call(bg.LotteryData.from_long, table, **roles)
    data = bg.ProspectTheory().simulate(tasks, seed=1)
    for model in (bg.ExpectedUtility, bg.ProspectTheory):
        fit = measure_call(f'{model.__name__} by "map"', partial(model().fit, data, **MAP))
    for function in (bg.value_curve, bg.weighting_curve, bg.certainty_equivalents):
        time_call(function, fit)
    time_plot(bg.plot_value_curve, fit)
    time_plot(bg.plot_weighting_curve, fit)


def time_layouts(task_count, option_count, attribute_count):
    frame, formula = simulate_choices(np.full(task_count, option_count), attribute_count, seed=1)
    names, chosen = formula.split(" + "), frame["option"][frame["chosen"]].to_numpy()
    table = frame.pivot(index="task", columns="option", values=names)
    table.columns = [f"{name}.{option}" for name, option in table.columns]
    time_call(
        bg.ChoiceData.from_wide, table.assign(y=chosen), options=range(option_count), choice="y"
    )

    design = 1 + (frame[names] > 0)
    keys = frame["task"] // 10, frame["task"] % 10, frame["option"]
    design[["Version", "Task", "Concept"]] = 1 + np.column_stack(keys)
    responses = pd.DataFrame(1 + chosen.reshape(-1, 10), columns=range(1, 11))
    responses = responses.add_prefix("CBC_Random")
    responses["sys_RespNum"] = responses["sys_CBCVersion_CBC"] = 1 + responses.index
    time_call(bg.ChoiceData.from_design, design, responses)


def time_studies(person_count, directory):
    query = {"target": "C", "competitor": "B", "added": "D", "effect": 0.1, "repeats": 20}
    result = time_call(bg.power, "cpu + memory", bg.datasets.pc(), persons=person_count, **query)
    time_plot(bg.plot_power, result)
    time_plot(
        bg.plot_reproduction,
        time_call(bg.reproduce, directory / "paper.csv", data=["pc"], splits=1),
    )


def time_all(task_count, max_option_count, attribute_count):
    time_fits(task_count, max_option_count, attribute_count)
    with tempfile.TemporaryDirectory() as directory:
        time_functions(task_count, max_option_count, attribute_count, Path(directory))
        time_rankings(task_count // 2, max_option_count + 2, Path(directory))
        time_studies(task_count, Path(directory))
    time_lotteries(task_count)
    time_layouts(task_count, max_option_count, attribute_count)


def time_small_input():
    """1,000 tasks of 2 to 4 options and 3 attributes."""
    time_all(1000, 4, 3)


def time_large_input():
    """10,000 tasks of 2 to 8 options and 6 attributes."""
    time_all(10_000, 8, 6)


def time_wide_input():
    """2,000 tasks of 2 to 50 options and 200 attributes."""
    frame, formula = simulate_ragged_choices(2000, 50, 200)
    data = build_choice_data(frame)
    fixed = bg.GPUA(formula, features=bg.Linear(), eta=0.1, xi=0.005, c=1)
    for name, model in {
        "Logit": bg.Logit(formula),
        "GPUA": bg.GPUA(formula),
        "fixed": fixed,
    }.items():
        measure_call(f'{name} by "map"', partial(model.fit, data, **MAP))
    fit = measure_call("fixed by NUTS", partial(fixed.fit, data, seed=1, progress=False))
    for function in (bg.Fit.predict, bg.loo, bg.ppc):
        time_call(function, fit)


if __name__ == "__main__":
    run_cases(time_small_input, time_large_input, time_wide_input)
