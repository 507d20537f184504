"""Simulated choices without context effects, on which the paper's model gives false positives."""

import numpy as np
import pandas as pd

import bayes_gpua as bg

# Five options on a line that trades one attribute for the other, as in a compromise experiment.
COMPROMISE_OPTIONS = pd.DataFrame(
    {"option": list("ABCDE"), "x1": [1.0, 2, 3, 4, 5], "x2": [5.0, 4, 3, 2, 1]}
)
CONTEXT_QUERY = {"options": COMPROMISE_OPTIONS[1:4], "target": "C", "competitor": "B", "added": "D"}


def _generate_options(rng, task_count=1000):
    frame = pd.DataFrame(rng.uniform(0.5, 5.5, (3 * task_count, 2)), columns=["x1", "x2"])
    return frame.assign(task=np.repeat(np.arange(task_count), 3), option=list("abc") * task_count)


def _draw_choices(rng, frame, value, is_purchase=True, **roles):
    """Draw a logit choice from each consecutive three rows."""
    utility = np.reshape(value, (-1, 3)) + rng.gumbel(size=(len(frame) // 3, 3))
    chosen = (utility.argmax(axis=1)[:, None] == np.arange(3)) & np.reshape(is_purchase, (-1, 1))
    frame = frame.assign(chosen=chosen.ravel())
    return bg.ChoiceData.from_long(frame, task="task", option="option", choice="chosen", **roles)


def _simulate_random_tasks(rng, value, task_count=1000):
    frame = _generate_options(rng, task_count)
    return _draw_choices(rng, frame, value(frame["x1"], frame["x2"]))


def _cycle_choice_sets(task_count):
    """Repeat the choice sets ABC, BCD and CDE cyclically."""
    rows = (np.arange(task_count)[:, None] % 3 + np.arange(3)).ravel()
    return COMPROMISE_OPTIONS.take(rows).assign(
        task=np.repeat(np.arange(task_count), 3), option_index=rows
    )


def draw_fixed_set_counts(rng, values, choosers=400):
    tasks = []
    for first in range(3):
        odds = np.exp(np.asarray(values)[first : first + 3])
        counts = rng.multinomial(choosers, odds / odds.sum())
        tasks.append(COMPROMISE_OPTIONS[first : first + 3].assign(task=first, count=counts))
    return bg.ChoiceData.from_long(pd.concat(tasks), task="task", option="option", count="count")


def simulate_linear(rng):
    return _simulate_random_tasks(rng, lambda x1, x2: 0.7 * x1 + 0.5 * x2)


def simulate_concave(rng):
    return _simulate_random_tasks(rng, lambda x1, x2: 2 * np.log(x1) + 2 * np.log(x2))


def simulate_concave_fixed_sets(rng):
    return draw_fixed_set_counts(
        rng, 2 * np.log(COMPROMISE_OPTIONS["x1"]) + 2 * np.log(COMPROMISE_OPTIONS["x2"])
    )


def simulate_popular_option(rng):
    return draw_fixed_set_counts(rng, [0, 0.1, 0.9, 0.3, 0.4])


def simulate_two_segments(rng):
    """Each person chooses once, and prefers one end of the line or the other."""
    frame = _cycle_choice_sets(1200)
    slope = rng.choice([-1.0, 1.0], 1200)[frame["task"]]
    return _draw_choices(rng, frame, slope * frame["x1"])


def simulate_brand_loyalty(rng):
    """60 persons choose 9 times, each with a random intercept for each of three brands."""
    frame = _generate_options(rng, 540).assign(person=lambda x: x["task"] // 9)
    intercepts = rng.normal(0, 1.5, (60, 3))[frame["person"], frame.index % 3]
    value = 0.7 * frame["x1"] + 0.5 * frame["x2"] + intercepts
    return _draw_choices(rng, frame.assign(brand=frame["option"]), value, person="person")


def simulate_option_loyalty(rng):
    """60 persons see each choice set 3 times, with a random intercept for each option."""
    frame = _cycle_choice_sets(540).assign(person=lambda x: x["task"] // 9)
    intercepts = rng.normal(0, 1, (60, 5))[frame["person"], frame["option_index"]]
    return _draw_choices(rng, frame, intercepts, person="person")


def simulate_one_repeat(rng):
    """As `simulate_two_segments`, but one person in 600 chooses twice."""
    frame = simulate_two_segments(rng).frame
    frame = frame.assign(person=frame["task"] - (frame["task"] % 600 == 1))
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"}
    return bg.ChoiceData.from_long(frame, **roles)


def _generate_panel(rng, person_count=60, task_count=10):
    frame = _generate_options(rng, person_count * task_count)
    return frame.assign(person=frame["task"] // task_count)


def simulate_trade_off_tastes(rng):
    """Each person chooses once among random options, with their own weight on x1 against x2."""
    frame = _generate_options(rng)
    weight = rng.uniform(0, 2, 1000)[frame["task"]]
    value = weight * frame["x1"] + (2 - weight) * frame["x2"]
    return _draw_choices(rng, frame, value)


def simulate_task_tastes(rng):
    """60 persons see each choice set 3 times, with a new slope in every task."""
    frame = _cycle_choice_sets(540).assign(person=lambda x: x["task"] // 9)
    value = rng.normal(0, 1.5, 540)[frame["task"]] * frame["x1"]
    return _draw_choices(rng, frame, value, person="person")


def simulate_tailored_sets(rng):
    """Each person has an ideal point on the trade-off, and is offered options near it."""
    frame = _generate_panel(rng)
    ideal = rng.uniform(1, 5, 60)[frame["person"]]
    x1 = ideal + rng.normal(0, 0.8, len(frame))
    frame = frame.assign(x1=x1, x2=6 - x1 + rng.normal(0, 0.3, len(frame)))
    value = 0.5 * (frame["x1"] + frame["x2"]) - (x1 - ideal) ** 2
    return _draw_choices(rng, frame, value, person="person")


def simulate_middle_position(rng, sorted_share=1.0):
    """The middle position is preferred, and `sorted_share` of the tasks are sorted by x1."""
    frame = _generate_options(rng)
    x1 = frame["x1"].to_numpy().reshape(-1, 3)
    x1 = np.where(rng.random((len(x1), 1)) < sorted_share, np.sort(x1), x1).ravel()
    frame = frame.assign(x1=x1, x2=6 - x1 + rng.normal(0, 0.5, len(frame)))
    value = 0.5 * (frame["x1"] + frame["x2"]) + 0.6 * (frame["option"] == "b")
    return _draw_choices(rng, frame, value)


def _simulate_slopes(rng, slopes):
    frame = _generate_panel(rng, len(slopes))
    value = (frame[["x1", "x2"]] * slopes[frame["person"]]).sum(axis=1)
    return _draw_choices(rng, frame, value, person="person")


def simulate_error_scales(rng):
    """Persons trade the attributes off alike, but some choose almost at random."""
    return _simulate_slopes(rng, rng.lognormal(0, 1, (100, 1)) * np.ones(2))


def simulate_ignored_attributes(rng):
    """Each person ignores each attribute with probability 0.3."""
    return _simulate_slopes(rng, 1.5 * (rng.random((100, 2)) > 0.3))


def simulate_brand_effect(rng):
    """A factor whose reference level is by far the most preferred."""
    frame, brand = _generate_options(rng), rng.integers(3, size=3000)
    value = 0.7 * frame["x1"] + 0.5 * frame["x2"] + np.array([1.5, 0, 0.3])[brand]
    return _draw_choices(rng, frame.assign(brand=np.array(list("abc"))[brand]), value)


def simulate_two_groups(rng):
    """The same curved value, but one product's units are 100 and 1,000 times the other's."""
    frame = _generate_options(rng)
    value, is_car = 2 * np.log(frame["x1"] * frame["x2"]), frame["task"] % 2 == 1
    frame.loc[is_car, ["x1", "x2"]] *= [100, 1000]
    return _draw_choices(
        rng, frame.assign(kind=np.where(is_car, "car", "pen")), value, group="kind"
    )


def simulate_outside_option(rng):
    """A plain logit in which about a third buy nothing."""
    frame = _generate_options(rng)
    value = (0.7 * frame["x1"] + 0.5 * frame["x2"]).to_numpy()
    odds = np.exp(value - 4.3).reshape(-1, 3).sum(axis=1)
    return _draw_choices(
        rng, frame, value, rng.random(len(odds)) < odds / (1 + odds), outside="none"
    )


def add_compromise_effect(rng, data, attributes=("x1", "x2"), probability=0.15):
    """Move each choice of an inside option to its task's most central one, with `probability`."""
    x = data.frame[list(attributes)].reset_index(drop=True)[~data.is_outside]
    task = data.task_of_row[~data.is_outside]
    distances = ((x - x.groupby(task).transform("mean")) / x.groupby(task).transform("std")) ** 2
    moved = rng.binomial(data.counts.astype(int), probability) * ~data.is_outside
    counts = data.counts - moved
    counts[distances.sum(axis=1).groupby(task).idxmin()] += np.bincount(data.task_of_row, moved)
    return data.with_counts(counts)
