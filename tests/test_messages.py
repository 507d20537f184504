import copy
import json
import pickle
import warnings

import pytest

import bayes_gpua as bg
from bayes_gpua.messages import Argument, Message, PythonOnly, format_for_cli

FLAGS = {"person": "--person", "target_accept": "--target-accept", "options": "--options"}
MESSAGE = Message(
    t"{3000:,} rows repeat {'a'!r}.",
    t"Pass {Argument('person')}.",
    t"Or leave out {Argument('c', 0)}.",
    PythonOnly("See Logit()."),
)


@pytest.mark.parametrize(
    ("argument", "python_text", "cli_text"),
    [
        (Argument("person"), "person=", "--person"),
        (Argument("person", is_bare=True), "person", "--person"),
        (Argument("person", "id"), 'person="id"', '--person "id"'),
        (Argument("person", True), "person=True", "--person"),
        (Argument("target_accept", 0.99), "target_accept=0.99", "--target-accept 0.99"),
        (Argument("options", ["a", "b"]), "options=['a', 'b']", '--options "a,b"'),
        (Argument("options", {1: "a", 2: "b"}), "options={1: 'a', 2: 'b'}", '--options "1=a,2=b"'),
        (PythonOnly("from_wide", "a wide file"), "from_wide", "a wide file"),
    ],
)
def test_argument_is_rendered_for_each_interface(argument, python_text, cli_text):
    error = bg.ModelError(t"Use {argument}.")
    assert str(error) == f"Use {python_text}."
    assert format_for_cli(error, FLAGS) == f"Use {cli_text}."


def test_cli_omits_remedies_that_it_has_no_option_for():
    assert MESSAGE == "3,000 rows repeat 'a'. Pass person=. Or leave out c=0. See Logit()."
    assert format_for_cli(MESSAGE, FLAGS) == "3,000 rows repeat 'a'. Pass --person."


def test_labels_that_resemble_arguments_are_unchanged():
    label = "person=3"
    assert format_for_cli(t"No option {label}.", FLAGS) == "No option person=3."


def test_structure_survives_nesting_copying_and_serialization():
    error = bg.ChoiceDataError(MESSAGE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.warn(MESSAGE, bg.FitWarning, stacklevel=1)
    for variant in (
        Message(t"{error}"),
        "" + MESSAGE + "",
        caught[0].message,
        copy.deepcopy(MESSAGE),
        pickle.loads(pickle.dumps(error)),
        Message.from_dict(json.loads(json.dumps(MESSAGE.to_dict()))),
    ):
        assert str(variant) == MESSAGE
        assert format_for_cli(variant, FLAGS) == format_for_cli(MESSAGE, FLAGS)
