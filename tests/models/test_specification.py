"""How models appear in `help` and in tab completion."""

import inspect
import pydoc

import pytest

import bayes_gpua as bg


def list_completions(item):
    return {name for name in dir(item) if not name.startswith("_")}


@pytest.mark.parametrize("name", inspect.signature(bg.GPUA).parameters)
def test_help_documents_every_gpua_argument(name):
    class_docstring = pydoc.plain(pydoc.render_doc(bg.GPUA)).partition("Method resolution")[0]
    assert f"  {name}: " in class_docstring


@pytest.mark.parametrize("model", [bg.GPUA("x"), bg.Logit("x"), bg.CDM()], ids=repr)
def test_model_completions_are_arguments_and_public_methods(model):
    arguments = inspect.signature(type(model)).parameters
    assert list_completions(model) == {*arguments, "build", "fit", "simulate"}


@pytest.mark.parametrize("item", [bg.Fourier(), bg.RandomTastes(), bg.LatentClasses(2)], ids=repr)
def test_feature_and_taste_completions_are_arguments(item):
    assert list_completions(item) == set(inspect.signature(type(item)).parameters)
