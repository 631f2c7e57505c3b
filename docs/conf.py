"""Sphinx's settings for the manual. `nox -s docs` builds it, from the root of the repository.

The pages are plain Markdown, so that they also read well in the repository. What only a site has is added
here: the sidebar, from the lists in docs/README.md, and the reference, at the comments that ask for it.
"""

import posixpath
import re
import shutil
from pathlib import Path

import tfgrad2

project = "tfgrad2"
release = tfgrad2.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxarg.ext",
    "sphinx_copybutton",
]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**", "migration_guide/**", "examples/README.md"]
exclude_patterns = ["docs/_build"]

myst_heading_anchors = 4
smartquotes = False  # They would turn --strict into a dash.
default_role = "code"
autodoc_typehints = "none"  # Tensors are Any, so the words of a docstring say more.
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_static_path = ["_static"]
html_css_files = ["wide.css"]
html_show_copyright = False
html_copy_source = False

_SECTION = re.compile(r"^## (.+)\n((?:(?!## ).*\n)*)", re.MULTILINE)
_PAGE = re.compile(r"\]\(([\w./]+)\.md\)")
_GENERATED = {
    r"<!-- docstrings: ([\w.]+) -->": ".. automodule:: \\1\n   :members:\n   :imported-members:",
    r"<!-- command: (\w+) -->": (
        ".. argparse::\n   :module: tfgrad2.cli\n   :func: _parser\n   :prog: tfgrad2\n   :path: \\1\n"
        "   :nodefault:"
    ),
}


def _sidebar() -> str:
    """A hidden table of contents for each section of docs/README.md."""
    contents = Path(__file__).with_name("README.md").read_text(encoding="utf-8")
    trees = []
    for caption, text in _SECTION.findall(contents):
        pages = [posixpath.normpath(f"docs/{page}") for page in _PAGE.findall(text)]
        trees.append("\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"]))
    return "\n\n".join(["```{toctree}\n:hidden:\ndocs/README\n```", *trees])


def _add_generated_parts(app, name, source) -> None:
    if name == root_doc:
        source[0] += f"\n{_sidebar()}\n"
    if name == "migration_guide/README":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\n*\n```\n"
    for comment, directive in _GENERATED.items():
        source[0] = re.sub(comment, f"```{{eval-rst}}\n{directive}\n```", source[0])


def _open_at_the_readme(app, error) -> None:
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app) -> None:
    app.connect("source-read", _add_generated_parts)
    app.connect("build-finished", _open_at_the_readme)
