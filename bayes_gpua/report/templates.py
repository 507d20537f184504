"""Render the package's HTML templates, with every value escaped."""

from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bayes_gpua.errors import escape_control_characters


def render_template(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("bayes_gpua.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda x: x if isinstance(x, Markup) else escape_control_characters(x),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name).render(version=version("bayes-gpua"), **values)
