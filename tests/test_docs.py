"""Every Python block in the README and docs/ runs, and so does every docstring example.

The blocks of a page share one module. A comment on the line before a block says what it needs:
`<!-- needs: tf>=2.10 -->`, or the name of a module, as in `<!-- needs: distributed -->`.
"""

import doctest
import importlib
import importlib.util
import re
import sys
import types

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.support import ROOT, TF

BLOCK = re.compile(r"(?:^<!-- needs: (.+?) -->\n)?^```python\n((?:.*\n)*?)```$", re.MULTILINE)
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/[a-z]*/*.md")]
SOURCES = [path for path in (ROOT / "tfgrad2").rglob("*.py") if ">>>" in path.read_text(encoding="utf-8")]


def is_met(need):
    if need.startswith("tf>="):
        return tuple(map(int, need[4:].split("."))) <= TF
    return importlib.util.find_spec(need) is not None


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.relative_to(ROOT).as_posix())
@pytest.mark.slow
def test_page_runs(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    blocks = BLOCK.findall(text)
    assert len(blocks) == text.count("```python")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    for number, (needs, code) in enumerate(blocks):
        if all(is_met(need) for need in needs.split()):
            path = tmp_path / f"block_{number}.py"  # AutoGraph reads source from files.
            path.write_text(code, encoding="utf-8")
            exec(compile(code, str(path), "exec"), vars(module))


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
