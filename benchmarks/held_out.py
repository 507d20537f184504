"""The table of held-out scores in docs/context-models.md: every model on the same five folds.

    pip install -e '.[benchmarks]'
    python benchmarks/held_out.py [--only WORD ...]

Each result is cached as it completes, so an interrupted run resumes.
"""

import argparse
import json
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GroupShuffleSplit
from threadpoolctl import threadpool_limits

import bayes_gpua as bg

TRAITS = ["group", "purpose", "first", "ticket", "who", "luggage", "age", "male", "income", "ga"]
TREES = "Gradient-boosted trees"


@dataclass
class Study:
    data: bg.ChoiceData
    formula: str
    attributes: list[str]  # The trees get these for every option,
    traits: tuple[str, ...] = ()  # and these once.
    similarity: str | None = None

    @property
    def folds(self) -> list:
        return bg.splits(self.data, by="person", folds=5, seed=0, attributes=self.attributes)


def build_experiment_study(data: bg.ChoiceData, formula: str, attributes: list[str]) -> Study:
    """The options' labels leak their roles, so label each by its attributes instead."""
    # Unrounded, the last bits of a rescaled attribute would tell the trees which product it is.
    frame, roles = data.frame.round(6), data.roles
    shown = [*attributes, *([roles.group] if roles.group else [])]
    item = frame.groupby(shown).ngroup()
    duplicate_index = item.groupby([data.task_of_row, item]).cumcount()
    frame = frame.assign(option=10 * item + duplicate_index)
    if "m" in attributes:
        # The amounts differ from person to person and are correlated with their tastes.
        frame["usual_m"] = np.log(frame["m"]).groupby(frame[roles.person]).transform("mean")
    named = {role: roles.column_by_role.get(role) for role in ("task", "choice", "person", "group")}
    return Study(bg.ChoiceData.from_long(frame, option="option", **named), formula, attributes)


def build_swissmetro_study() -> Study:
    frame = bg.datasets.swissmetro().frame.copy()
    # A level that few people have could be missing from a training part.
    for name in TRAITS:
        person_counts = frame.groupby(name)["id"].transform("nunique")
        frame[name] = frame[name].where(person_counts >= 20, frame[name].mode()[0])
    data = bg.ChoiceData.from_long(frame, task="task", option="mode", choice="choice", person="id")
    base_formula = "C(mode) + np.log(time) + np.log1p(cost) + headway + seats"
    traits = " + ".join(f"C({x})" if frame[x].nunique() > 2 else x for x in TRAITS)
    attributes, all_traits = ["cost", "time", "headway", "seats"], (*TRAITS, "origin", "dest")
    return Study(
        data,
        f"{base_formula} + ({traits}):C(mode)",
        attributes,
        all_traits,
        similarity=base_formula,
    )


STUDIES = {
    "Noguchi": lambda: build_experiment_study(bg.datasets.noguchi(), "x1 + x2", ["x1", "x2"]),
    "Noguchi, raw by group": lambda: build_experiment_study(
        bg.datasets.noguchi(group=True), "attr1 + attr2", ["attr1", "attr2"]
    ),
    "Molter": lambda: build_experiment_study(
        bg.datasets.molter(), "np.log(p) + np.log(m)", ["p", "m"]
    ),
    "Swissmetro": build_swissmetro_study,
}


def build_models(study: Study) -> dict:
    formula, kernel_settings = study.formula, {"similarity": study.similarity}
    table = {
        "Logit": bg.Logit(formula),
        "Logit, Smooth": bg.Logit(formula, features=bg.Smooth()),
        "MixedLogit": bg.MixedLogit(formula),
        "Logit, 4 latent classes": bg.Logit(formula, tastes=bg.LatentClasses(4)),
        "ContextLogit": bg.ContextLogit(formula),
        "RandomRegret": bg.RandomRegret(formula),
        "ContextualConcavity": bg.ContextualConcavity(formula),
        "CDM": bg.CDM(formula),
        "GPUA": bg.GPUA(formula, **kernel_settings),
        "GPUA, no tastes": bg.GPUA(formula, tastes=None, **kernel_settings),
        "GPUA, no tastes, per attribute": bg.GPUA(
            formula, tastes=None, per_attribute=True, **kernel_settings
        ),
        "MultiScaleGPUA": bg.MultiScaleGPUA(formula, **kernel_settings),
        "MultiScaleGPUA, no tastes": bg.MultiScaleGPUA(formula, tastes=None, **kernel_settings),
    }
    if "car" in study.data.options:
        table["NestedLogit"] = bg.NestedLogit(formula, nests={"existing": ["train", "car"]})
    if "usual_m" in study.data.frame:
        tastes = bg.RandomTastes(traits="usual_m")
        table["MixedLogit, tailored"] = bg.MixedLogit(formula, tastes=tastes)
        table["MultiScaleGPUA, tailored"] = bg.MultiScaleGPUA(formula, tastes=tastes)
    return {**table, TREES: None}


def predict_with_model(model, study: Study) -> np.ndarray | None:
    """Each row's held-out probability, or None if the model cannot predict new options."""
    folds = study.folds
    if isinstance(model, bg.CDM) and any({*x.test.options} - {*x.train.options} for x in folds):
        return None
    with warnings.catch_warnings(action="ignore", category=bg.FitWarning):
        result = bg.cross_validate(model, study.data, folds=folds, method="map", draws=400)
    return result.predictions.sort_values("row")["probability"].to_numpy()


def predict_with_trees(study: Study) -> np.ndarray:
    """One classifier over the task's options, in the order of their labels."""
    data = study.data
    task, first = data.task_of_row, data.starts[:-1]
    slot = data.option_of_row
    if len(data.options) > data.sizes.max():
        slot = pd.Series(slot).groupby(task).rank().to_numpy(int) - 1
    shown = np.full((data.n_tasks, data.sizes.max(), len(study.attributes)), np.nan)
    shown[task, slot] = data.frame[study.attributes]
    groups = [] if data.groups is None else [data.group_of_task]
    traits = data.frame[list(study.traits)].to_numpy(float)[first]
    x = np.column_stack([shown.reshape(data.n_tasks, -1), traits, *groups])
    y, probabilities = slot[data.counts > 0], np.zeros(shown.shape[:2])
    for fold in study.folds:
        is_test = np.isin(np.arange(data.n_tasks), task[fold.test_rows])
        trees = fit_boosted_trees(x[~is_test], y[~is_test], data.person_of_task[~is_test])
        probabilities[is_test] = trees.predict_proba(x[is_test])
    return probabilities[task, slot] / np.bincount(task, probabilities[task, slot])[task]


def fit_boosted_trees(
    x: np.ndarray, y: np.ndarray, person: np.ndarray
) -> HistGradientBoostingClassifier:
    """The number of trees is chosen on a fifth of the training people, and then all are used."""
    trees = HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_leaf_nodes=8,
        min_samples_leaf=50,
        max_features=0.3,
        max_iter=1000,
        early_stopping=True,
        n_iter_no_change=20,
        random_state=0,
    )
    a, b = next(GroupShuffleSplit(1, test_size=0.2, random_state=0).split(x, groups=person))
    trees.fit(x[a], y[a], X_val=x[b], y_val=y[b])
    best = max(int(np.argmax(trees.validation_score_)), 1)
    return trees.set_params(early_stopping=False, max_iter=best).fit(x, y)


def compute_target_shares(data: bg.ChoiceData, probabilities: np.ndarray) -> dict[str, float]:
    """`effect` and `role` are read here, and nowhere else."""
    if "role" not in data.frame:
        return {}
    totals = (
        pd.Series(probabilities).groupby([data.frame["effect"], data.frame["role"]]).sum().unstack()
    )
    return (totals["target"] / (totals["target"] + totals["competitor"])).dropna().to_dict()


def evaluate_model(model, study: Study) -> dict:
    start, data = time.process_time(), study.data
    probabilities = predict_with_trees(study) if model is None else predict_with_model(model, study)
    if probabilities is None:
        return {}
    return {
        "score": float(np.log(probabilities[data.counts > 0]).mean()),
        "shares": compute_target_shares(data, probabilities),
        "cpu_seconds": round(time.process_time() - start, 1),
    }


def format_markdown(results: dict, describe) -> str:
    cells = {
        study: {model: describe(result) for model, result in row.items()}
        for study, row in results.items()
    }
    table = pd.DataFrame(cells).replace("", np.nan).dropna(how="all").dropna(how="all", axis=1)
    lines = [["Model", *table.columns], ["---"] * (1 + table.shape[1])]
    lines += [[model, *row] for model, row in table.fillna("").iterrows()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path(".held_out_cache/results.json"))
    parser.add_argument("--only", nargs="+", default=[], help='words in "study / model"')
    arguments = parser.parse_args()
    path = arguments.results
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    for title, load in STUDIES.items():
        study, row = load(), results.setdefault(title, {})
        row["Observed"] = {"shares": compute_target_shares(study.data, study.data.counts)}
        for name, model in build_models(study).items():
            if name not in row and all(word in f"{title} / {name}" for word in arguments.only):
                row[name] = evaluate_model(model, study)
                print(f"{title} / {name}: {row[name]}", flush=True)
                path.with_suffix(".part").write_text(json.dumps(results, indent=1))
                path.with_suffix(".part").replace(path)
    print(
        format_markdown(results, lambda x: f"{x['score']:.4f}" if "score" in x else ""), end="\n\n"
    )
    print(
        format_markdown(
            results, lambda x: ", ".join(f"{y:.3f}" for y in x.get("shares", {}).values())
        )
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
