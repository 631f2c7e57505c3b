"""Every Python block in the README and docs/ runs, and so does every docstring example.

The blocks of a page share one module. A comment on the line before a block says what it needs:
`<!-- needs: tf>=2.10 -->`, or the name of a module, as in `<!-- needs: distributed -->`. A text block
that follows it, after the comment `<!-- output -->`, is what it prints; there `...` matches anything. A
block that opens with a file's name, as in `# mylib.py`, is also saved under it for later blocks to import.
"""

import contextlib
import doctest
import importlib
import importlib.util
import io
import re
import sys
import types

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.support import ROOT, TF

BLOCK = re.compile(r"(?:^<!-- needs: (.+?) -->\n)?^```python\n((?:.*\n)*?)```$", re.MULTILINE)
OUTPUT = re.compile(r"\s*<!-- output -->\s*```text\n((?:.*\n)*?)```$", re.MULTILINE)
FILE_NAME = re.compile(r"# (\w+\.py)\n")
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/[a-z]*/*.md")]
SOURCES = [path for path in (ROOT / "tfgrad2").rglob("*.py") if ">>>" in path.read_text(encoding="utf-8")]


def is_met(need):
    if need.startswith("tf>="):
        return tuple(map(int, need[4:].split("."))) <= TF
    return importlib.util.find_spec(need) is not None


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Run the blocks of a text in an empty folder, and return their module."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)

    def run(text):
        blocks = list(BLOCK.finditer(text))
        assert len(blocks) == text.count("```python")
        for number, block in enumerate(blocks):
            needs, code = block.groups("")
            if not all(is_met(need) for need in needs.split()):
                continue
            named = FILE_NAME.match(code)
            path = tmp_path / (named[1] if named else f"block_{number}.py")  # AutoGraph reads source files.
            path.write_text(code, encoding="utf-8")
            importlib.invalidate_caches()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, str(path), "exec"), vars(module))
            shown = OUTPUT.match(text, block.end())
            if shown:
                assert_shows(shown[1], printed.getvalue())
        return module

    return run


def assert_shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), f"The block printed:\n{printed}"


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.relative_to(ROOT).as_posix())
@pytest.mark.slow
def test_page_runs(page, run_page):
    run_page(page.read_text(encoding="utf-8"))


@pytest.mark.once
def test_a_page_that_shows_another_output_fails(run_page):
    page = "```python\nprint(1, 2)\n```\n<!-- output -->\n```text\n{} ...\n```\n"
    run_page(page.format(1))
    with pytest.raises(AssertionError, match="printed"):
        run_page(page.format(2))


def test_the_tutorials_library_passes_its_own_tests(run_page):
    tests = run_page((ROOT / "docs/tutorials/library.md").read_text(encoding="utf-8"))
    for mode in tfgrad2.testing.MODES:
        tests.test_norm(mode)
    tests.test_norm_against_finite_differences()


@pytest.mark.once
def test_links_lead_somewhere():
    for page in [*PAGES, *(ROOT / "migration_guide").glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("path", sorted(SOURCES), ids=lambda path: str(path.relative_to(ROOT)))
def test_docstring_examples(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".__init__", "")
    names = {"np": np, "tf": tf, "tfgrad2": tfgrad2}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed
