"""Read the pages of the migration guide, and run their code.

The page of an idiom opens with the code to port. Each block under "Drop-in port" or "Idiomatic port" is a
port of its own, which runs after that code. A table whose first heading is a call says what the unported code
gives in each mode, and its first row is the right answer.
"""

import ast
import contextlib
import re
from dataclasses import dataclass

from tests.support import ROOT
from tests.test_docs import BLOCK
from tfgrad2.overrides._tf.op_tables import unregister_gradient

GUIDE = ROOT / "migration_guide"
MODES_OF_ROW = {
    "TF1 graph, tape over `tf.function`": ["graph", "tape_over_function"],
    "other tapes": ["eager", "tape_in_function"],
    "eager tape": ["eager"],
    "tape inside `tf.function`": ["tape_in_function"],
    "any graph": ["graph", "tape_in_function", "tape_over_function"],
    "every mode": ["graph", "eager", "tape_in_function", "tape_over_function"],
}
TABLE = re.compile(r"^\| `(.+)\((.*)\)` \| value \|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


@dataclass(frozen=True)
class Table:
    callee: str
    inputs: tuple
    rows: dict  # For each mode, the cells of the value and of the gradients.

    @property
    def right_mode(self):
        return next(iter(self.rows))


@dataclass(frozen=True)
class Page:
    name: str
    text: str
    before: list
    drop_ins: list
    idiomatic: list
    tables: list


def blocks(text):
    found = [code for _, code in BLOCK.findall(text)]
    assert len(found) == text.count("```python")
    return found


def read(name):
    text = (GUIDE / f"{name}.md").read_text(encoding="utf-8")
    sections = dict(section.split("\n", 1) for section in text.split("\n## ")[1:])
    return Page(
        name,
        text,
        before=blocks(next(iter(sections.values()))),
        drop_ins=blocks(sections.get("Drop-in port", "")),
        idiomatic=blocks(sections.get("Idiomatic port", "")),
        tables=[_table(*match) for match in TABLE.findall(text)],
    )


def _table(callee, arguments, body):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in body.splitlines()]
    by_mode = {mode: cells for row, *cells in rows for mode in MODES_OF_ROW[row]}
    return Table(callee, ast.literal_eval(f"({arguments},)"), by_mode)


def unregister(codes):
    for name in re.findall(r'RegisterGradient\("(\w+)"\)', "".join(codes)):
        unregister_gradient(name)


@contextlib.contextmanager
def running(*codes):
    """The names that the blocks define. The gradients that they register last only as long as this does."""
    names = {"__name__": "guide"}
    try:
        for code in codes:
            exec(code, names)
        yield names
    finally:
        unregister(codes)


PAGES = [read(path.stem) for path in sorted(GUIDE.glob("*.md"))]
IDIOMS = [page for page in PAGES if "\n## Under TF2\n" in page.text]
