"""`tfgrad2 matrix`: a test matrix for the user's own project, as JSON or a file for nox, tox or GitHub."""

from __future__ import annotations

import argparse
import importlib.util
import json
import shlex
from typing import TYPE_CHECKING, Any, Sequence

from tfgrad2.cli.releases import ROWS, Row
from tfgrad2.cli.terminal import emit, say

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

_MOST_PATCHES = 100  # No release of TensorFlow has had more than five.

_NOX = '''\
# noxfile.py, from: {command}
#
#   pip install "nox[uv,rattler]"
#   nox, or for one row: nox -s tf{newest}

import subprocess

import nox

nox.needs_version = ">=2026.10.20"
nox.options.error_on_missing_interpreters = True  # A row that cannot run is a failure.

ROWS = {{
{rows}
}}


def backend(python):
    """Use this Python if it is on PATH, and else take it from conda-forge, which still has 3.7."""
    try:
        subprocess.run([f"python{{python}}", "--version"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "rattler|micromamba|mamba|conda|uv"
    return "uv"


def add_session(name, python, requirements):
    @nox.session(name=name, python=python, venv_backend=backend(python))
    def tests(session):
        """Run the tests on one release of TensorFlow."""
        session.install(".", "pytest", *requirements)
        session.run("pytest", *session.posargs)


for name, (python, requirements) in ROWS.items():
    add_session(name, python, requirements)
'''

_TOX = """\
# tox.ini, from: {command}
#
#   pip install tox tox-uv
#   tox, or for one row: tox -e tf{newest}
#
# uv fetches any Python that is not on PATH, except 3.7. conda-forge and pyenv still have that.

[tox]
# tox's own virtualenv no longer makes environments for the old Pythons.
requires = tox-uv
skip_missing_interpreters = false
env_list = {names}

[testenv]
# A dependency that conflicts with a row is an error, and does not replace the row's TensorFlow.
constrain_package_deps = true
deps = pytest
commands = pytest {{posargs}}
{rows}
"""

_GITHUB = """\
# .github/workflows/tensorflow.yml, from: {command}

name: TensorFlow

on: [push, pull_request]

permissions:
  contents: read

jobs:
  tests:
    name: TensorFlow ${{{{ matrix.tensorflow }}}}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
{rows}
    defaults:
      run:
        shell: bash -el {{0}} # A login shell activates the environment.
    steps:
      - uses: actions/checkout@v7
      # conda-forge's old Pythons run on any image. Those of setup-python go when their image does.
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: tests
          create-args: python=${{{{ matrix.python }}}} pip
      - run: python -m pip install . pytest ${{{{ matrix.requirements }}}}
      - run: pytest
"""


def _as_json(rows: Sequence[Row], command: str) -> str:
    objects = [{"tensorflow": r.tensorflow, "python": r.python, "requirements": r.requirements} for r in rows]
    return json.dumps(objects, indent=2) + "\n"


def _as_nox(rows: Sequence[Row], command: str) -> str:
    # Not "tf-2.10": nox compares names that are Python expressions by value, and would run 2.1 too.
    lines = [f'    "tf{row.minor}": ("{row.python}", {json.dumps(row.requirements)}),' for row in rows]
    return _NOX.format(command=command, newest=rows[-1].minor, rows="\n".join(lines))


def _as_tox(rows: Sequence[Row], command: str) -> str:
    sections = [
        f"\n[testenv:tf{row.minor}]\nbase_python = python{row.python}\n"
        + "\n    ".join(["deps =", "{[testenv]deps}", *row.requirements])
        for row in rows
    ]
    names = ", ".join(f"tf{row.minor}" for row in rows)
    return _TOX.format(command=command, newest=rows[-1].minor, names=names, rows="\n".join(sections))


def _as_github(rows: Sequence[Row], command: str) -> str:
    entries = [
        f'          - tensorflow: "{row.tensorflow}"\n'
        f'            python: "{row.python}"\n'
        f'            requirements: "{_shell_words(row.requirements)}"'
        for row in rows
    ]
    return _GITHUB.format(command=command, rows="\n".join(entries))


_FORMATS = {"json": _as_json, "nox": _as_nox, "tox": _as_tox, "github": _as_github}


def add_parser(commands: Any) -> argparse.ArgumentParser:
    purpose = "Print a test matrix for your own project: each TensorFlow with its Python and its pins"
    parser = commands.add_parser("matrix", help=purpose, description=f"{purpose}.")
    parser.add_argument(
        "--tensorflow",
        type=_specifier,
        metavar="SPECIFIER",
        help="the releases that you support, as pip reads it, such as '>=2.4,<2.16'; default: all",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="every minor release, not only the first, the last and a few between",
    )
    parser.add_argument(
        "--format",
        choices=list(_FORMATS),
        required=True,
        help="what to print: the rows as JSON, a noxfile.py, a tox.ini or a GitHub workflow",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    rows = list(ROWS) if options.tensorflow is None else _matching(options.tensorflow)
    if not rows:
        known = ", ".join(row.tensorflow for row in ROWS)
        say(f"No release matches --tensorflow '{options.tensorflow}'. The releases are {known}.")
        return 2
    if not options.all:
        rows = [row for row in rows if row.default or row in (rows[0], rows[-1])]
    command = ["tfgrad2", "matrix"]
    command += ["--tensorflow", str(options.tensorflow)] if options.tensorflow else []
    command += ["--all"] if options.all else []
    emit(_FORMATS[options.format](rows, _shell_words([*command, "--format", options.format])).encode())
    return 0


def _specifier(text: str) -> SpecifierSet:
    """Parse a version specifier, in which a bare version stands for all its patches."""
    if importlib.util.find_spec("packaging") is None:
        raise argparse.ArgumentTypeError("this needs the package `packaging`. Run: pip install packaging")
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(f"=={text}.*" if text.replace(".", "").isdigit() else text)
    except InvalidSpecifier:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a version specifier. Write, for example, 2.15 or '>=2.4,<2.16'."
        ) from None


def _matching(specifier: SpecifierSet) -> list[Row]:
    """The rows that pip would accept. Reports those that only their patch number leaves out."""
    *closed, newest = ROWS
    for row in closed:
        if f"{row.minor}.0" in specifier and row.tensorflow not in specifier:
            say(f"TensorFlow {row.minor} is left out: its row, {row.tensorflow}, is not '{specifier}'.")
    return [row for row in closed if row.tensorflow in specifier] + _nearest_patch(newest, specifier)


def _nearest_patch(row: Row, specifier: SpecifierSet) -> list[Row]:
    """The newest release still gets patches, so its row takes the one that the specifier asks for."""
    known = int(row.tensorflow.rpartition(".")[2])
    # The patches that are known to exist come first.
    candidates = map(row.at_patch, [*range(known, -1, -1), *range(known + 1, _MOST_PATCHES)])
    return [candidate for candidate in candidates if candidate.tensorflow in specifier][:1]


def _shell_words(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
