import pandas as pd
import pytest

import bayes_gpua as bg

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
CONTROL = "\x1b[2J\x07\x9b\u202e"
A, B, C, CPU = (f"{x}{CONTROL}" for x in ("B", "C", "D", "cpu"))


def assert_escaped(*results):
    for result in results:
        texts = [repr(result), str(result), getattr(result, "_repr_html_", str)()]
        assert not set("".join(texts)) & set("\x1b\x07\x9b\u202e"), type(result).__name__


def test_choice_results_escape_control_characters():
    frame = bg.datasets.pc().frame.astype({"option": str, "set": str})
    frame = frame.assign(option=frame["option"] + CONTROL, set=frame["set"] + CONTROL)
    frame = frame.rename(columns={"cpu": CPU})
    data = bg.ChoiceData.from_long(frame, task="set", option="option", count="count")
    analysis = bg.analyze(data, f"`{CPU}`", method="map", draws=100, seed=0, progress=False)
    fit, options = analysis.fit, frame[["option", CPU]].head(3)
    assert_escaped(
        *(data, analysis, analysis.effect, fit, fit.model, *analysis.checks.values()),
        *(
            bg.loo(fit),
            bg.part_worths(fit),
            bg.importances(fit),
            bg.elasticities(fit, options, price=CPU),
        ),
        bg.what_if(fit, options, drop=A),
        bg.best_line_up(fit, options, k=3, margin=1, outside_share=0.5),
        bg.best_decoy(fit, options, target=B, competitor=A, extrapolate=True),
        bg.price_curve(fit, options, target=B, price=CPU, extrapolate=True),
    )


def test_ranking_and_lottery_results_escape_control_characters():
    data = bg.RankingData.from_orders({(A, B, C): 5, (B, C, A): 3})
    fit = bg.PlackettLuce().fit(data, method="map", draws=100, seed=0)
    assert_escaped(data, fit, bg.kemeny(data), bg.decide(fit), bg.ppc(fit, draws=100))
    table = pd.DataFrame({"task": 1, "option": [A, B], "x": [1, 2], "p": 1, "n": [3, 4]})
    roles = {"task": "task", "option": "option", "outcome": "x", "probability": "p", "count": "n"}
    assert_escaped(bg.LotteryData.from_long(table, **roles))


def test_error_escapes_control_characters():
    assert_escaped(bg.ChoiceDataError(f"There is no option {A}."))
