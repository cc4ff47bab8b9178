"""Sphinx's settings for `make docs`. The pages are plain Markdown, whose links also work on a git host."""

import importlib.metadata
import inspect
import re
from pathlib import Path

from flax import nnx

DOCS = Path(__file__).parent

project = "nnxfit"
release = importlib.metadata.version("nnxfit")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 3
smartquotes = False
default_role = "literal"  # docstrings mark code with single backticks

autodoc_default_options = {"members": True}
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # many of the types are private, and each argument is described
napoleon_custom_sections = [("Attributes", "params_style"), "Returns"]  # or the text before a colon is read as a type
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 100

html_theme = "furo"
html_title = f"nnxfit {release}"
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"


def adapt_links(app, name, source):
    """Makes the README the home page. The site has no folders to browse, so a link to one becomes its text."""
    text = source[0]
    if name == "index":
        readme = (DOCS.parent / "README.md").read_text()
        readme = re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")
        text = f"{readme}\n{text}"
    text = text.replace("](../README.md", "](index.md")
    source[0] = re.sub(
        r"\[([^\]]+)\]\((\.\./[^)#]*)\)", lambda link: link[1] if (DOCS / link[2]).is_dir() else link[0], text
    )


def link_pages(app, what, name, value, options, lines):
    lines[:] = [re.sub(r"\bdocs/([\w-]+)\.md", r":doc:`/\1`", line) for line in lines]


def show_constructor(app, what, name, value, options, signature, result):
    """A module's metaclass hides its arguments."""
    if inspect.isclass(value) and issubclass(value, nnx.Module):
        _, *parameters = inspect.signature(value.__init__).parameters.values()
        return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])), None
    return None


def skip_field(app, what, name, value, skip, options):
    """A named tuple's fields are described in its class's docstring."""
    return True if (inspect.getdoc(value) or "").startswith("Alias for field") else None


def setup(app):
    app.connect("source-read", adapt_links)
    app.connect("autodoc-process-docstring", link_pages)
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("autodoc-skip-member", skip_field)
