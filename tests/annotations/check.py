"""Mypy and pyright accept right programs, and reject each slip. `nox -s callers` runs this file.

They check the installed package, outside the checkout. Pyright has stubs of TensorFlow, and mypy has none.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def mypy(folder, strict):
    options = ["--strict"] if strict else ["--check-untyped-defs", "--allow-redefinition"]
    command = [sys.executable, "-m", "mypy", "--ignore-missing-imports", "--output=json", *options, "."]
    found = map(json.loads, filter(None, output_of(command, folder).splitlines()))
    return {(Path(e["file"]).name, e["line"]): e["message"] for e in found if e["severity"] == "error"}


def pyright(folder, strict):
    settings = {"reportMissingImports": False, "typeCheckingMode": "standard" if strict else "basic"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    found = json.loads(output_of(command, folder))["generalDiagnostics"]
    errors = [e for e in found if e["severity"] == "error"]
    return {(Path(e["file"]).name, e["range"]["start"]["line"] + 1): e["message"] for e in errors}


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1) and not done.stderr, done.stdout + done.stderr
    return done.stdout


def assert_none(faults):
    report = "\n".join(sorted(faults))
    assert not report, report


@pytest.fixture(params=[mypy, pyright], ids=["mypy", "pyright"])
def errors_in(request, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MYPY_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "mypy"))
    return request.param


def test_the_slips_are_rejected_and_nothing_else(errors_in, tmp_path):
    lines = Path(shutil.copy(HERE / "callers.py", tmp_path)).read_text(encoding="utf-8").splitlines()
    slips = {number: line for number, line in enumerate(lines, 1) if line.endswith("# slip")}
    errors = {number: message for (_, number), message in errors_in(tmp_path, strict=True).items()}
    assert_none(f"{lines[number - 1]}\n{errors[number]}" for number in errors.keys() - slips.keys())
    assert_none(f"accepted: {slips[number]}" for number in slips.keys() - errors.keys())


def test_the_typed_options_are_those_of_with_gradient():
    def definition(path, name):
        statements = ast.parse((ROOT / "tfgrad2" / path).read_text(encoding="utf-8")).body
        return [node for node in statements if getattr(node, "name", None) == name][-1]

    typed = [field.target.id for field in definition("_op/hints.pyi", "OpOptions").body]
    assert typed == [parameter.arg for parameter in definition("core.py", "with_gradient").args.kwonlyargs]


def documented_programs():
    """A program for each example, each page of the docs, and each block of the guide, which reuses names."""
    programs = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/[a-z]*/*.md")]:
        programs["_".join(page.relative_to(ROOT).with_suffix(".py").parts)] = "".join(blocks(page))
    imports = "import numpy as np\nimport tensorflow as tf\nimport tfgrad2\n"
    for page in ROOT.glob("migration_guide/*.md"):
        programs.update({f"guide_{page.stem}_{i}.py": imports + code for i, code in enumerate(blocks(page))})
    return programs


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def test_the_docs_and_examples_get_no_error_from_our_types(errors_in, tmp_path):
    """They are not written for a checker, so what it reports with tfgrad2 hidden does not count."""
    programs = {**documented_programs(), "slip.py": "import tfgrad2\ntfgrad2.with_gradeint\n"}

    def errors_with(package):
        (tmp_path / package).mkdir()
        for name, text in programs.items():
            (tmp_path / package / name).write_text(text.replace("tfgrad2", package), encoding="utf-8")
        return errors_in(tmp_path / package, strict=False)

    errors = errors_with("tfgrad2")
    ours = errors.keys() - errors_with("hidden").keys()
    ours.remove(("slip.py", 2))
    assert_none(f"{name}: {programs[name].splitlines()[n - 1]}\n{errors[name, n]}" for name, n in ours)
