"""The version matrix, and the project's other checks.

`nox` runs lint, types and the default rows; `nox -s tf2.7` one row; `nox -t all` every row.
Arguments after `--` go to pytest, or name a benchmark.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True


class Row(NamedTuple):
    tensorflow: str
    python: str
    pins: tuple[str, ...] = ()
    default: bool = False

    @property
    def requirement(self) -> str:
        # 1.15.5 and 2.0.4 have no separate CPU build.
        package = "tensorflow" if self.tensorflow.startswith(("1.", "2.0.")) else "tensorflow-cpu"
        return f"{package}=={self.tensorflow}"


OLD = ("protobuf<3.21", "h5py<3")
ROWS = {
    "1.15": Row("1.15.5", "3.7", OLD, default=True),
    "2.0": Row("2.0.4", "3.7", OLD, default=True),
    "2.1": Row("2.1.4", "3.7", OLD),
    "2.2": Row("2.2.3", "3.8", OLD),
    "2.3": Row("2.3.4", "3.8", OLD),
    "2.4": Row("2.4.4", "3.8", OLD, default=True),
    "2.5": Row("2.5.3", "3.8", ("protobuf<3.21",)),
    "2.6": Row("2.6.5", "3.8"),
    "2.7": Row("2.7.4", "3.9", ("numpy<1.24",)),
    "2.8": Row("2.8.4", "3.9", ("numpy<2",)),
    "2.9": Row("2.9.3", "3.9", ("numpy<2",)),
    "2.10": Row("2.10.1", "3.9", ("numpy<2",), default=True),
    "2.11": Row("2.11.1", "3.10", ("numpy<2",)),
    "2.12": Row("2.12.1", "3.10"),
    "2.13": Row("2.13.1", "3.10"),
    "2.14": Row("2.14.1", "3.11", ("numpy<2",)),
    "2.15": Row("2.15.1", "3.11", default=True),
    # These two need NumPy 1, on which the latest Keras cannot save.
    "2.16": Row("2.16.2", "3.12", ("keras<3.9",)),
    "2.17": Row("2.17.1", "3.12", ("keras<3.9",)),
    "2.18": Row("2.18.1", "3.12"),
    "2.19": Row("2.19.1", "3.12"),
    "2.20": Row("2.20.0", "3.12"),
    "2.21": Row("2.21.0", "3.12"),
    "2.22": Row("2.22.0", "3.13", default=True),
}
OLDEST, *_, NEWEST = ROWS
TEST_TOOLS = ("pytest", "pytest-timeout", "hypothesis", "scipy", "pillow", "libcst", "loky", "tqdm")


def find_python(version: str) -> str:
    """An interpreter on PATH or in pyenv. Failing that the bare version, which nox asks uv to fetch."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    on_path = shutil.which(f"python{version}")
    # pyenv's shim for a version is on PATH, but fails unless that version is activated.
    candidates = [on_path] if on_path and pyenv not in Path(on_path).parents else []
    candidates += sorted(map(str, pyenv.glob(f"versions/{version}.*/bin/python")))
    return next(iter(candidates), version)


def install(session: nox.Session, row: Row, *more: str) -> None:
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # Each subprocess would compile TensorFlow again.
    session.install(row.requirement, *row.pins, "typing-extensions", *more)
    # Without dependencies: `tensorflow` would be laid over `tensorflow-cpu`.
    session.install("--no-deps", "--editable", ".")


def test_row(session: nox.Session, name: str) -> None:
    row = ROWS[name]
    install(session, row, *TEST_TOOLS, *(["distributed"] if name == NEWEST else []))
    if tuple(map(int, name.split("."))) >= (2, 16):
        session.install("--no-deps", f"tf-keras~={name}.0")
    selection = [] if name in (OLDEST, NEWEST) else ["-m", "not once"]
    pytest = ["python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings"]
    session.run(*pytest, *selection, *session.posargs)
    if name == OLDEST and not session.posargs:
        session.run(*pytest, "--no-eager")


def add_row(name: str, row: Row) -> None:
    def run(session: nox.Session) -> None:
        test_row(session, name)

    run.__doc__ = f"The tests on TensorFlow {row.tensorflow} and Python {row.python}."
    # Not "tf-2.10": nox compares names that are Python expressions by value, and would run 2.1 too.
    nox.session(name=f"tf{name}", python=find_python(row.python), default=row.default, tags=["all"])(run)


for _name, _row in ROWS.items():
    add_row(_name, _row)

on_newest = {"python": find_python(ROWS[NEWEST].python)}


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff, on all code."""
    session.install("ruff==0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(**on_newest)
def types(session: nox.Session) -> None:
    """Mypy, on the source. TensorFlow has no annotations, so it need not be installed."""
    session.install("mypy==2.5.0", "numpy", "typing-extensions", "libcst")
    session.run("mypy")


@nox.session(default=False, **on_newest)
def package(session: nox.Session) -> None:
    """A wheel and a git URL each install, and run an example outside the checkout."""
    checkout = Path.cwd()
    session.install(ROWS[NEWEST].requirement)
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--wheel", "--out-dir", folder, external=True)
        shutil.copy("examples/square.py", folder)
        with session.chdir(folder):
            for source in (str(next(Path(folder).glob("*.whl"))), f"git+{checkout.as_uri()}"):
                session.install("--no-deps", "--reinstall", source)
                session.run("python", "square.py")
                session.run("tfgrad2", "--help", silent=True)


@nox.session(default=False, **on_newest)
def bench(session: nox.Session) -> None:
    """The benchmarks. JAX and PyTorch take part if you install them in this session's environment."""
    install(session, ROWS[NEWEST], "scipy", "libcst", "loky", "tqdm")
    for name in session.posargs or ("ops", "overrides", "numeric", "check_speed"):
        session.run("python", f"benchmarks/{name}.py")


@nox.session(default=False, **on_newest)
def soak(session: nox.Session) -> None:
    """The load tests at full length."""
    install(session, ROWS[NEWEST], *TEST_TOOLS)
    session.run("python", "-m", "pytest", "-q", "--soak", "--timeout=3600", "-m", "load", *session.posargs)


@nox.session(default=False, python=False)
def rows(session: nox.Session) -> None:
    """The default rows as JSON, for CI."""
    print(json.dumps([{"row": name, "python": row.python} for name, row in ROWS.items() if row.default]))
