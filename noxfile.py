"""The tests, the version matrix and the project's other checks. `nox --list` describes each session.

Arguments after `--` go to pytest, or name a benchmark.
"""

from __future__ import annotations

import json
import os
import platform
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).resolve().parent
ROWS = {row.minor: row for row in runpy.run_path(str(ROOT / "tfgrad2/cli/releases.py"))["ROWS"]}
OLDEST, *_, NEWEST = ROWS.values()

PYTEST = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
TEST_TOOLS = (*PYTEST, "scipy", "pillow", "libcst", "loky", "tqdm")
NEWEST_TOOLS = ("distributed", "pylops")
RUFF = "ruff==0.17.8"
MYPY = "mypy==2.5.0"
SPHINX = ("sphinx==9.0.4", "myst-parser==5.2.1", "furo==2025.12.19", "sphinx-argparse==0.6.1")
CLI_TESTS = ("tests/migrate", "tests/matrix")
QUICK_TESTS = (
    "tests/contract/test_values.py",
    "tests/overrides/test_rules.py",
    "tests/compat/test_named_gradients.py",
    "tests/numeric/test_differences.py",
    "tests/test_architecture.py",
)
#: What depends on the release of Python: signatures, frames, threads and closures.
PYTHON_TESTS = (
    "tests/contract/test_op_object.py",
    "tests/ordinary/test_closures.py",
    "tests/overrides/test_lifetime.py",
)
BENCHMARKS = ("ops", "user_code", "overrides", "numeric", "linear", "implicit", "check_speed")

#: `.ci/run` sets this to keep to its time. The workflow runs every session in full.
SHORT = bool(os.environ.get("TFGRAD2_SHORT_ROWS"))
OLDER_ROWS = [row for row in ROWS.values() if row.default and row is not NEWEST]

# A smaller download, which other platforms do not have.
HAS_CPU_BUILD = (sys.platform, platform.machine()) in [("linux", "x86_64"), ("win32", "AMD64")]
TENSORFLOW = "tensorflow-cpu" if HAS_CPU_BUILD else "tensorflow"
CONDA_FORGE = "rattler|micromamba|mamba|conda"


def find_python(version: str) -> str | None:
    """An interpreter on PATH or in pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    on_path = shutil.which(f"python{version}")
    # pyenv's shim for a version is on PATH, but fails unless that version is activated.
    candidates = [on_path] if on_path and pyenv not in Path(on_path).parents else []
    candidates += sorted(map(str, pyenv.glob(f"versions/{version}.*/bin/python")))
    return next(iter(candidates), None)


def on_python(version: str) -> dict[str, str]:
    """A session's options for this Python: the installed one, or else conda-forge's, which still has 3.7."""
    found = find_python(version)
    return {"python": found} if found else {"python": version, "venv_backend": f"{CONDA_FORGE}|uv"}


def install(session: nox.Session, *requirements: str) -> None:
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # Each subprocess would compile TensorFlow again.
    session.install("numpy", "typing-extensions", *requirements)
    # Without dependencies: `tensorflow` would be laid over `tensorflow-cpu`.
    session.install("--no-deps", "--editable", ".")


def install_row(session: nox.Session, row, *more: str) -> None:
    package = "tensorflow" if row.minor in ("1.15", "2.0") else TENSORFLOW  # These have no CPU build.
    install(session, f"{package}=={row.tensorflow}", *row.pins, *more)


def install_newest(session: nox.Session, *more: str) -> str | None:
    """Install the newest TensorFlow that the session's Python has, and return its minor version."""
    session.install("--upgrade-package", TENSORFLOW, TENSORFLOW)
    shown = session.run_install("uv", "pip", "show", TENSORFLOW, external=True, silent=True)
    if shown is None:  # Under --no-install.
        return None
    minor = re.search(r"^Version: (\d+\.\d+)", shown, re.MULTILINE)[1]
    install(session, f"{TENSORFLOW}=={minor}.*", *(ROWS[minor].pins if minor in ROWS else ()), *more)
    return minor


def install_tf1_extra(session: nox.Session, minor: str | None) -> None:
    """What `tfgrad2[tf1]` installs, without the `tensorflow` that `tf-keras` requires."""
    if minor and tuple(map(int, minor.split("."))) >= (2, 16):
        session.install("--no-deps", f"tf-keras~={minor}.0")
    if minor != OLDEST.minor:
        session.install("tf-slim")


def pytest(session: nox.Session, *arguments: str) -> None:
    """Run pytest on every core. PYTEST_XDIST_AUTO_NUM_WORKERS sets another number; 0 means no workers."""
    options = ["-q", "-p", "no:cacheprovider", "--disable-warnings"]
    parallel = ["--numprocesses=logical", "--maxprocesses=8", "--dist=worksteal"]
    session.run("python", "-m", "pytest", *options, *parallel, *arguments)


def test_library(session: nox.Session, *options: str) -> None:
    pytest(session, *options, *(f"--ignore={path}" for path in CLI_TESTS), *session.posargs)


def test_command_line(session: nox.Session) -> None:
    install(session, *PYTEST, "libcst", "packaging", "pyyaml", "tqdm")
    pytest(session, f"-otestpaths={' '.join(CLI_TESTS)}", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """The library's tests, on this Python and the newest TensorFlow that it has."""
    install_tf1_extra(session, install_newest(session, *TEST_TOOLS, *NEWEST_TOOLS))
    test_library(session)


@nox.session
def cli(session: nox.Session) -> None:
    """The command line's tests, on this Python, without TensorFlow."""
    test_command_line(session)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Ruff, and the central tests of each part in every mode."""
    install_newest(session, *TEST_TOOLS, RUFF)
    run_ruff(session)
    slow = "--deselect=tests/test_architecture.py::test_importing"  # It imports TensorFlow in a new process.
    pytest(session, f"-otestpaths={' '.join(QUICK_TESTS)}", slow, *session.posargs)


def run_ruff(session: nox.Session) -> None:
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(default=False, tags=["static"])
def lint(session: nox.Session) -> None:
    """Ruff, on all code."""
    session.install(RUFF)
    run_ruff(session)


@nox.session(default=False, tags=["static"], **on_python(NEWEST.python))
def types(session: nox.Session) -> None:
    """Mypy, on the source. TensorFlow has no annotations, so it need not be installed."""
    session.install(MYPY, "numpy", "typing-extensions", "libcst", "packaging")
    session.run("mypy")


def selection(row) -> list[str]:
    """Pytest's options for the tests that a row runs."""
    if SHORT and row in OLDER_ROWS:
        return ["-m", "not once and not slow", f"--share={OLDER_ROWS.index(row) + 1}/10"]
    return [] if row in (OLDEST, NEWEST) else ["-m", "not once"]


def add_row(row) -> None:
    def run(session: nox.Session) -> None:
        install_row(session, row, *TEST_TOOLS, *(NEWEST_TOOLS if row is NEWEST else ()))
        install_tf1_extra(session, row.minor)
        test_library(session, *selection(row))
        if row is OLDEST and not session.posargs and not SHORT:
            test_library(session, "--no-eager", *selection(row))

    run.__doc__ = f"The library's tests, on TensorFlow {row.tensorflow} and Python {row.python}."
    tags = ["all", *(["rows"] if row.default else []), *(["newest"] if row is NEWEST else [])]
    # Not "tf-2.10": nox compares names that are Python expressions by value, and would run 2.1 too.
    nox.session(name=f"tf{row.minor}", default=False, tags=tags, **on_python(row.python))(run)


def add_python(version: str) -> None:
    def run(session: nox.Session) -> None:
        install_row(session, NEWEST, *TEST_TOOLS)
        install_tf1_extra(session, NEWEST.minor)
        short = ["-k", "not slow or main_thread", f"-otestpaths={' '.join(PYTHON_TESTS)}"]
        test_library(session, *(short if SHORT else []))

    run.__doc__ = f"The library's tests, on the newest TensorFlow and Python {version}."
    nox.session(name=f"py{version}", default=False, tags=["all", "rows"], **on_python(version))(run)


for _row in ROWS.values():
    add_row(_row)
for _version in ("3.12", "3.14"):  # No default row runs on these.
    add_python(_version)


@nox.session(default=False, tags=["checks"], requires=["workflows"])
def package(session: nox.Session) -> None:
    """The tutorial's library depends on a wheel or a git URL, and passes its nox and tox matrices."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    rows = [f"tf{row.minor}" for row in (OLDEST, NEWEST)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        repository = snapshot(session, folder / "tfgrad2")
        session.run("uv", "build", "--quiet", "--wheel", "-o", folder, repository, external=True)
        (wheel,) = folder.glob("*.whl")
        session.install("nox[uv,rattler]", "tox", "tox-uv", "pre-commit", "numpy", "typing-extensions")
        session.install("--no-deps", "--reinstall", wheel)

        pythons = filter(None, [find_python(OLDEST.python), find_python(NEWEST.python)])
        with session.chdir(write_library(folder / "with_nox", wheel.as_uri())):
            write_matrix(session, "nox", Path("noxfile.py"))
            session.run("nox", "-s", *rows, env=with_on_path(pythons))
        with session.chdir(write_library(folder / "with_tox", f"git+file://localhost{repository}")):
            write_matrix(session, "tox", Path("tox.ini"))
            # tox cannot fetch Python 3.7, so it takes the interpreters that nox found or fetched.
            pythons = [python.resolve() for python in folder.glob("with_nox/.nox/tf*/bin/python")]
            session.run("tox", "-e", ",".join(rows), env=with_on_path(pythons))
            check_hook(session, repository, home=folder / "pre-commit")


def snapshot(session: nox.Session, target: Path) -> Path:
    """Commit the working tree to a new repository. Installers cannot clone from a shallow checkout."""
    git = ["git", f"--git-dir={target / '.git'}"]
    identity = ["-c", "user.name=nox", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    session.run("git", "init", "--quiet", target, external=True)
    session.run(*git, f"--work-tree={ROOT}", "add", "--all", external=True)
    session.run(*git, *identity, "commit", "--quiet", "--no-verify", "--message=Snapshot", external=True)
    session.run("git", "-C", target, "reset", "--quiet", "--hard", external=True)
    return target


def write_library(folder: Path, url: str) -> Path:
    """Write the tutorial's files, each of which opens with its name, with tfgrad2 at this URL."""
    page = (ROOT / "docs/tutorials/library.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("git+file://localhost/path/to/clone", url), encoding="utf-8")
    return folder


def write_matrix(session: nox.Session, form: str, path: Path, *options: str) -> None:
    with path.open("w") as file:
        session.run("tfgrad2", "matrix", *options, "--format", form, stdout=file, stderr=None)


def with_on_path(programs) -> dict[str, str]:
    return {"PATH": os.pathsep.join([*map(os.path.dirname, programs), os.environ["PATH"]])}


def check_hook(session: nox.Session, repository: Path, home: Path) -> None:
    """The pre-commit hook finds a TF1 idiom, and installs no TensorFlow."""
    Path("old.py").write_text("import tensorflow as tf\ntf.Graph().gradient_override_map({})\n")
    revision = session.run("git", "-C", repository, "rev-parse", "HEAD", external=True, silent=True).strip()
    config = {"repos": [{"repo": str(repository), "rev": revision, "hooks": [{"id": "tfgrad2-check"}]}]}
    Path(".pre-commit-config.yaml").write_text(json.dumps(config))
    session.run("git", "init", "--quiet", external=True)
    environment = {"PRE_COMMIT_HOME": str(home)}
    said = session.run("pre-commit", "run", "--files=old.py", env=environment, success_codes=[1], silent=True)
    if "old.py:2:1: TG001" not in said:
        session.error(f"The hook did not report the idiom:\n{said}")
    if any(home.rglob("tensorflow*.dist-info")):
        session.error("The hook installed TensorFlow.")


@nox.session(default=False, python=NEWEST.python, venv_backend=CONDA_FORGE)
def workflows(session: nox.Session) -> None:
    """Actionlint, on this project's workflows and on a generated one."""
    session.conda_install("actionlint", "shellcheck", channel="conda-forge")
    install(session)
    generated = Path(session.create_tmp(), "generated.yml")
    write_matrix(session, "github", generated, "--all")
    session.run("actionlint", generated, *ROOT.glob(".github/workflows/*.yml"))
    session.run("shellcheck", ".ci/run")


@nox.session(name=f"cli{OLDEST.python}", default=False, tags=["rows"], **on_python(OLDEST.python))
def cli_on_oldest(session: nox.Session) -> None:
    """The command line's tests, on the oldest Python and the LibCST that it has."""
    test_command_line(session)


@nox.session(default=False, tags=["checks"], **on_python(NEWEST.python))
def callers(session: nox.Session) -> None:
    """Mypy and pyright, on callers' programs and the docs, against the built package."""
    session.install(MYPY, "pyright==1.1.414", "pytest", "pytest-timeout", "hypothesis", "numpy", "uv")
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "-o", folder)
        session.run(
            "uv", "pip", "install", "--quiet", "--no-deps", "--reinstall", *Path(folder).glob("*.whl")
        )
    session.run(
        "python",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/annotations/check.py",
        *session.posargs,
    )


@nox.session(default=False, tags=["docs"], **on_python(NEWEST.python))
def docs(session: nox.Session) -> None:
    """The manual, in docs/_build/html. A warning or a dead internal link fails."""
    install_row(session, NEWEST, *SPHINX, "sphinx-copybutton")
    options = ["--quiet", "--fresh-env", "--fail-on-warning", "--conf-dir=docs"]
    session.run("sphinx-build", *options, "--doctree-dir=docs/_build/doctrees", ".", "docs/_build/html")


@nox.session(default=False, **on_python(NEWEST.python))
def nightly(session: nox.Session) -> None:
    """The library's tests, on tf-nightly."""
    install(session, "--upgrade", "tf-nightly")
    session.install(*TEST_TOOLS)
    test_library(session)


@nox.session(default=False, venv_backend="venv")
def frameworks(session: nox.Session) -> None:
    """The examples that wrap JAX and PyTorch, on this Python. Pip's own settings choose PyTorch's build."""
    install(session, TENSORFLOW, *NEWEST.pins, "jax", "torch==2.13.0")
    for path in sorted(ROOT.glob("examples/frameworks/*.py")):
        session.run("python", path)


@nox.session(default=False, **on_python(NEWEST.python))
def bench(session: nox.Session) -> None:
    """The benchmarks. JAX and PyTorch take part if you install them in this session's environment."""
    install_row(session, NEWEST, "scipy", "libcst", "loky", "tqdm")
    for name in session.posargs or BENCHMARKS:
        session.run("python", f"benchmarks/{name}.py")


@nox.session(default=False, **on_python(NEWEST.python))
def soak(session: nox.Session) -> None:
    """The load tests at full length."""
    install_row(session, NEWEST, *TEST_TOOLS)
    test_library(session, "--soak", "--timeout=3600", "-m", "load")
