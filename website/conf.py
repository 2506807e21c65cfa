"""Sphinx's settings, and how it is to draw formulas and docstrings."""

import re
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert

project = html_title = "minitransformer"
extensions = ["myst_nb", "sphinx.ext.autodoc"]
nb_execution_mode = "off"  # the notebooks are stored with their output
nb_merge_streams = True
myst_enable_extensions = ["attrs_block", "dollarmath"]
myst_dmath_allow_digits = myst_dmath_allow_space = False  # so that prices stay prices
myst_heading_anchors = 3
default_role = "literal"  # docstrings put code between single backticks, as Markdown does
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"

html_theme = "furo"
html_static_path, html_css_files = ["static"], ["site.css"]
html_show_copyright = html_copy_source = False
html_math_renderer = "mathml"
html_js_files = ["to_the_match.js"]
html_use_index = False  # the search and the glossary do its job


def setup(app: Any) -> None:
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))
    app.connect("autodoc-process-docstring", _keep_tables)


def _write_formula(writer: Any, node: nodes.Element) -> None:
    is_block = isinstance(node, nodes.math_block)
    formula = convert(node.astext(), display="block" if is_block else "inline")
    writer.body.append(f'<div class="formula">{formula}</div>' if is_block else formula)
    raise nodes.SkipNode


def _keep_tables(
    app: Any, what: str, name: str, thing: Any, options: Any, lines: list[str]
) -> None:
    """A paragraph that is lined up with spaces is shown as it was typed."""
    paragraphs = [
        "::\n\n    " + each.replace("\n", "\n    ") if re.search(r"\S   +\S", each) else each
        for each in "\n".join(lines).split("\n\n")
    ]
    lines[:] = "\n\n".join(paragraphs).split("\n")
