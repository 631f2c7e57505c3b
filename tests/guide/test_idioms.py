"""The TF1 code of each page does what its tables say, and each port gives TF1's numbers in every mode."""

import ast
import functools

import numpy as np
import pytest

from tests.guide.pages import IDIOMS, read, running, unregister
from tests.support import assert_close
from tfgrad2 import cli
from tfgrad2.testing import MODES, run

pytestmark = pytest.mark.filterwarnings("error::tfgrad2.errors.OverrideWarning")

TABLES = [pytest.param(page, t, id=f"{page.name}-{t.callee}") for page in IDIOMS for t in page.tables]
PORTS = [
    pytest.param(page, code, id=f"{page.name}-{kind}{number}")
    for page in IDIOMS
    for kind, codes in [("drop_in", page.drop_ins), ("idiomatic", page.idiomatic)]
    for number, code in enumerate(codes)
]


def observe(names, table, mode, dy=None):
    return run(eval(table.callee, names), *table.inputs, mode=mode, dy=dy)


def assert_as_printed(result, cells):
    value, gradients = result
    expected = ast.literal_eval(f"({cells[0]}, {cells[1]})")
    assert len(expected) == 1 + len(gradients)
    for found, printed in zip([value, *gradients], expected):
        if printed is None:
            assert found is None
        else:
            assert_close(found, printed, rtol=5e-4, atol=1e-6)  # Tables show four digits.


@functools.lru_cache(maxsize=None)
def references(name):
    """For each table, a `dy` and the TF1 graph's result. An uneven `dy` exposes a port that ignores it."""
    page, found = read(name), []
    for table in page.tables:
        value, gradient = map(ast.literal_eval, table.rows[table.right_mode])
        if table.right_mode == "graph":
            dy = 0.7 - 2 * np.arange(np.size(value)).reshape(np.shape(value))
            with running(*page.before) as names:
                found.append((dy, observe(names, table, "graph", dy)))
        else:  # The code never ran in a graph, so the table is all there is.
            found.append((-2.0, (value, [-2 * np.array(gradient)])))
    return found


def assert_ported(page, expected, names, mode):
    for table, (dy, (value, gradients)) in zip(page.tables, expected):
        y, dxs = observe(names, table, mode, dy)
        for found, wanted in zip([y, *dxs], [value, *gradients]):
            assert_close(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("page, table", TABLES)
def test_unported_code_does_what_the_table_says(page, table, mode):
    cells = table.rows[mode]
    with running(*page.before) as names:
        if cells[0].startswith("`"):
            with pytest.raises(AttributeError, match=cells[0].strip("`")):
                observe(names, table, mode)
        else:
            assert_as_printed(observe(names, table, mode), cells)


@pytest.mark.parametrize("page, port", PORTS)
def test_port_gives_the_right_numbers(page, port, mode):
    expected = references(page.name)
    with running(*page.before, port) as names:
        if port in page.idiomatic:
            unregister(page.before)  # An idiomatic port has no use for a registered name.
        assert_ported(page, expected, names, mode)


@pytest.mark.once
@pytest.mark.parametrize("page", [p for p in IDIOMS if p.name != "custom_gradient"], ids=lambda p: p.name)
def test_migrate_ports_the_tf1_code(page, tmp_path):
    path = tmp_path / "model.py"
    path.write_text("\n\n".join(page.before), encoding="utf-8")
    assert cli.main(["check", str(path)]) == (1 if page.drop_ins else 0)
    assert cli.main(["migrate", "--write", str(path)]) == 0
    expected = references(page.name)
    with running(path.read_text(encoding="utf-8")) as names:
        for mode in ("eager", "tape_in_function"):  # Those that the TF1 code gets wrong.
            assert_ported(page, expected, names, mode)


@pytest.mark.once
@pytest.mark.parametrize("page", IDIOMS, ids=lambda page: page.name)
def test_page_is_complete(page):
    assert page.before and page.idiomatic
    assert page.drop_ins or page.name == "compiled_ops"
    assert len(page.tables) == page.text.count("|---|\n") > 0
    assert all(set(table.rows) == set(MODES) for table in page.tables)
