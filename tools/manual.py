"""MkDocs hooks that add the reference, and the pages that are outside docs/."""

import re
from os.path import normpath, relpath
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

import bayes_gpua as bg
from bayes_gpua.models.base import Model

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = {f"notebooks/{x.stem}.md": x for x in sorted(ROOT.glob("notebooks/*.ipynb"))}
EXTERNAL_PAGES = {
    "start.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    **NOTEBOOKS,
}
# Each page of the reference, and the packages whose public names it holds.
REFERENCE = {
    "Data": ["data", "datasets", "io"],
    "Models": ["models", "inference"],
    "Fits": ["results"],
    "Evaluation": ["analysis", "evaluation", "experiments", "reproduction", "report"],
    "Answers": ["postestimation"],
    "Plots": ["plots"],
    "Errors": ["errors"],
}
LINK = re.compile(r"(!?)\[([^][]*)\]\(([^():#\s]+)(#[^()\s]*)?\)")


def on_config(config):
    sections = {"Notebooks": list(NOTEBOOKS), "Reference": [_get_page_uri(x) for x in REFERENCE]}
    config.nav[-1:-1] = [{title: pages} for title, pages in sections.items() if pages]


def on_files(files, config):
    contents = {}
    for uri, path in EXTERNAL_PAGES.items():
        if uri in NOTEBOOKS:
            resources = {"output_files_dir": path.stem}
            contents[uri], exported = MarkdownExporter().from_filename(str(path), resources)
            contents |= {f"notebooks/{name}": x for name, x in exported["outputs"].items()}
        else:
            contents[uri] = path.read_text("utf-8")
    page_of = {package: title for title, packages in REFERENCE.items() for package in packages}
    contents |= {_get_page_uri(title): f"# {title}\n" for title in REFERENCE}
    for item in _list_public_items():
        contents[_get_page_uri(page_of[item.__module__.split(".")[1]])] += _format_entry(item)
    for uri, content in contents.items():
        files.append(File.generated(config, uri, content=content))


def on_page_markdown(markdown, page, **_):
    """Links are written for a code host. One to a file that the site lacks becomes plain text."""
    uri = page.file.src_uri
    source, uri_of = (
        EXTERNAL_PAGES.get(uri, ROOT / "docs" / uri),
        {v: k for k, v in EXTERNAL_PAGES.items()},
    )

    def rewrite_link(link):
        target = Path(normpath(source.parent / link[3]))
        if not target.exists():
            return link[0]  # MkDocs reports it, unless it is a notebook's picture.
        if target.is_file() and target.is_relative_to(ROOT / "docs"):
            relative_path = target.relative_to(ROOT / "docs")
        elif (relative_path := uri_of.get(target)) is None:
            return link[2]
        path = Path(relpath(relative_path, Path(uri).parent)).as_posix()
        return f"{link[1]}[{link[2]}]({path}{link[4] or ''})"

    return LINK.sub(rewrite_link, markdown)


def _get_page_uri(title):
    return f"reference/{title.lower()}.md"


def _list_public_items():
    items = [Model, *(getattr(bg, name) for name in bg.__all__ if name != "datasets")]
    return items + [getattr(bg.datasets, name) for name in bg.datasets.__all__]


def _format_entry(item):
    """A model's own methods serve the fitting code, and users call only those of `Model`."""
    entry = f"\n::: {item.__module__}.{item.__name__}\n"
    if item is Model:
        return f"{entry}    options: {{members: [fit, build, simulate]}}\n"
    if item is bg.ChoiceModel:
        hooks = "build_terms, build_hyperparameters, transform_utility, compute_utility"
        return f"{entry}    options: {{inherited_members: true, members: [{hooks}]}}\n"
    if item is bg.Fit:
        return f"{entry}    options: {{inherited_members: true}}\n"
    if item is not bg.Term and item.__module__.split(".")[1] in REFERENCE["Models"]:
        return f"{entry}    options: {{members: false}}\n"
    return entry
