"""Text formatting for the terminal and notebook representations of results."""

from textwrap import fill

from bayes_gpua.errors import escape_multiline_text

LINE_WIDTH = 96


def wrap_with_hanging_indent(text: str) -> str:
    return fill(text, LINE_WIDTH, subsequent_indent="  ")


def wrap_notebook_html(html: str) -> str:
    """Escape control characters, and prevent MathJax from typesetting between two `$` signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{escape_multiline_text(html)}</div>'
