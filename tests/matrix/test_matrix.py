"""`tfgrad2 matrix`. `nox -s package` also runs the files that it prints, and lints the workflow."""

import configparser
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tfgrad2.cli import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/matrix.md").read_text(encoding="utf-8")


@pytest.fixture
def matrix(capsys):
    def run(form, *options):
        assert main(["matrix", *options, "--format", form]) == 0
        out, err = capsys.readouterr()
        assert not err
        return out

    return run


def minor(row):
    return row["tensorflow"].rpartition(".")[0]


@pytest.mark.parametrize(
    "options, expected",
    [
        ("", "1.15 2.0 2.4 2.10 2.15 2.22"),
        ("--all", " ".join(["1.15", *(f"2.{n}" for n in range(23))])),
        ("--tensorflow >=2.7,<2.17", "2.7 2.10 2.15 2.16"),
        ("--tensorflow '>= 2.5, < 2.9'", "2.5 2.8"),
        ("--tensorflow >=2.5,<2.9,!=2.6.* --all", "2.5 2.7 2.8"),
        ("--tensorflow ~=2.14", "2.14 2.15 2.22"),
        ("--tensorflow <2", "1.15"),
        ("--tensorflow 2.1", "2.1"),
        ("--tensorflow 2.10", "2.10"),
        ("--tensorflow 2.10.1", "2.10"),
        ("--tensorflow 1", "1.15"),
    ],
)
def test_rows(matrix, options, expected):
    assert [minor(row) for row in json.loads(matrix("json", *shlex.split(options)))] == expected.split()


@pytest.mark.parametrize(
    "specifier, patch",
    [("2.22", 1), (">=2.22.1", 1), ("==2.22.0", 0), ("~=2.22.0,!=2.22.1", 0), (">=2.22.3", 3), ("2.22.2", 2)],
)
def test_the_newest_row_takes_the_patch_that_is_asked_for(matrix, specifier, patch):
    (row,) = json.loads(matrix("json", "--tensorflow", specifier))
    assert row["requirements"] == [f"tensorflow==2.22.{patch}", "numpy<2.6"]


def test_the_docs_show_what_the_command_prints(matrix):
    assert (
        f"$ tfgrad2 matrix --tensorflow 2.10 --format json\n{matrix('json', '--tensorflow=2.10')}```" in PAGE
    )
    *most, last = map(minor, json.loads(matrix("json")))
    assert re.search(rf"\| none \| {', '.join(most)} \(.*\) and {last} \|", PAGE)
    for floor, python in re.findall(r"`(>=2\.\d+)` (?:starts )?at (?:Python )?(3\.\d+)", PAGE):
        assert json.loads(matrix("json", "--tensorflow", floor))[0]["python"] == python


def test_a_release_that_only_its_patch_leaves_out_is_reported(capsys):
    assert main(["matrix", "--tensorflow", ">=2.14,<=2.15", "--format", "json"]) == 0
    out, err = capsys.readouterr()
    assert [row["tensorflow"] for row in json.loads(out)] == ["2.14.1"]
    assert "2.15 is left out: its row, 2.15.1," in err


@pytest.mark.parametrize("specifier", [">=3", "<1.15", "==2.15", ">2.10,<2.4"])
def test_an_empty_matrix_is_an_error(specifier, capsys):
    assert main(["matrix", "--tensorflow", specifier, "--format", "nox"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "No release matches" in err and "2.15.1, 2.16.2" in err


@pytest.mark.parametrize("text", ["newest", "2.x", "=>2.4", "tensorflow>=2", ">=2.4 <2.9", ">=2\nimport os"])
def test_a_bad_specifier_is_refused_with_an_example(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["matrix", "--tensorflow", text, "--format", "json"])
    assert f"{text!r} is not a version specifier. Write, for example," in capsys.readouterr().err


def test_only_a_specifier_needs_packaging(matrix, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "packaging", None)
    assert json.loads(matrix("json"))
    with pytest.raises(SystemExit, match="2"):
        main(["matrix", "--tensorflow", ">=2", "--format", "json"])
    assert "pip install packaging" in capsys.readouterr().err


def nox_sessions(text, missing=()):
    """Run a noxfile, and return the options and the function of each session."""
    nox, sessions = mock.Mock(), []
    nox.session = lambda **options: lambda function: sessions.append((options, function))

    def start(command, **options):
        if command[0] in missing:
            raise FileNotFoundError(command[0])

    with mock.patch.dict(sys.modules, nox=nox), mock.patch("subprocess.run", start):
        exec(text, {})
    assert nox.options.error_on_missing_interpreters is True
    return sessions


def read_nox(text):
    for options, function in nox_sessions(text):
        session = mock.Mock(posargs=["-x"])
        function(session)
        (_, installed, _), ran = session.mock_calls
        assert installed[0] == "." and ran == mock.call.run("pytest", "-x")
        yield options["name"], options["python"], list(installed[1:])


def read_tox(text):
    config = configparser.ConfigParser()
    config.read_string(text)
    for name in config["tox"]["env_list"].split(", "):
        section = config[f"testenv:{name}"]
        dependencies = section["deps"].replace("{[testenv]deps}", config["testenv"]["deps"])
        yield name, section["base_python"].replace("python", ""), dependencies.split()


def read_github(text):
    job = yaml.safe_load(text)["jobs"]["tests"]
    for row in job["strategy"]["matrix"]["include"]:
        command = job["steps"][-2]["run"].replace("${{ matrix.requirements }}", row["requirements"])
        shell = shlex.shlex(
            command, posix=True, punctuation_chars="<>"
        )  # An unquoted < is a word of its own.
        shell.wordchars += "="
        words = list(shell)
        yield f"tf{minor(row)}", row["python"], words[words.index(".") + 1 :]


@pytest.mark.parametrize("form, read", [("nox", read_nox), ("tox", read_tox), ("github", read_github)])
def test_each_file_holds_the_rows_and_the_command_that_makes_it_again(matrix, form, read):
    options = ["--tensorflow", ">=1.15, !=2.9.*", "--all"]
    rows = json.loads(matrix("json", *options))
    text = matrix(form, *options)
    assert list(read(text)) == [(f"tf{minor(r)}", r["python"], ["pytest", *r["requirements"]]) for r in rows]
    program, command, *given, _, named_form = shlex.split(text.splitlines()[0].partition("from: ")[2])
    assert (program, command) == ("tfgrad2", "matrix")
    assert matrix(named_form, *given) == text


def test_the_noxfile_takes_a_missing_python_from_conda_forge(matrix):
    sessions = nox_sessions(matrix("nox", "--tensorflow", "<2.5"), missing=["python3.7"])
    backends = {options["name"]: options["venv_backend"].split("|")[0] for options, _ in sessions}
    assert backends == {"tf1.15": "rattler", "tf2.0": "rattler", "tf2.4": "uv"}


def test_it_imports_no_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('imported')")
    done = subprocess.run(
        [sys.executable, "-m", "tfgrad2", "matrix", "--tensorflow", "2.4", "--format", "json"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        stdout=subprocess.PIPE,
        check=True,
    )
    pins = ["protobuf<3.21", "h5py<3"]
    assert json.loads(done.stdout) == [
        {"tensorflow": "2.4.4", "python": "3.8", "requirements": ["tensorflow==2.4.4", *pins]}
    ]
