"""The fixers, as pairs of before and after."""

import re
from pathlib import Path

import pytest

from tests.migrate.samples import ROOT
from tfgrad2.cli.porting import engine
from tfgrad2.cli.porting.findings import Status

pytestmark = pytest.mark.once

CASES = re.findall(
    r"^=== (.+)\n->(.*)\n((?:.+\n)+)", Path(__file__).with_name("fixers.txt").read_text("utf-8"), re.MULTILINE
)


@pytest.mark.parametrize(("name", "expected", "case"), [pytest.param(*case, id=case[0]) for case in CASES])
def test_port(name, expected, case):
    tf1 = name.startswith("--tf1")
    before, _, after = case.replace("C.", "tfgrad2.compat.").partition("---\n")
    offset = 0 if re.search(r"\bimport\b", before) else 1
    if offset:
        before = "import tensorflow as tf\n" + before
        after = after and "import tensorflow as tf\nimport tfgrad2\n" + after

    ported, findings = engine.port(before, lambda name: False, tf1=tf1)
    assert ported == (after or before)
    found = [f"{f.code}@{f.line - offset}{'!' if f.status is Status.MANUAL else ''}" for f in findings]
    assert sorted(found) == sorted(expected.split())

    again, left = engine.port(ported, lambda name: False, tf1=tf1)
    assert again == ported
    assert sorted(f.code for f in left) == sorted(f.code for f in findings if f.status is Status.MANUAL)


@pytest.mark.parametrize(
    ("key", "nearest"), [("relu", "`Relu`"), ("MaxPooling", "`MaxPool`"), ("nn.leaky_relu", "`LeakyRelu`")]
)
def test_a_key_that_is_no_op_type_gets_the_nearest_names(key, nearest):
    code = f"import tensorflow as tf\ntf.get_default_graph().gradient_override_map({{{key!r}: 'G'}})\n"
    note = engine.port(code, lambda name: False)[1][-1]
    for finding in (note, *engine.check(code)):
        assert f"`{key}` is no op type (the nearest: {nearest}" in finding.text


def test_every_code_has_a_case_and_an_entry_in_the_guide():
    sources = "".join(
        path.read_text("utf-8") for path in (ROOT / "tfgrad2" / "cli" / "porting").rglob("*.py")
    )
    codes = set(re.findall(r"TG\d{3}", sources))
    guide = (ROOT / "migration_guide" / "codes.md").read_text("utf-8")
    assert set(re.findall(r"^#+ (TG\d{3})", guide, re.MULTILINE)) == codes
    assert set(re.findall(r"TG\d{3}", "".join(case[1] for case in CASES))) == codes - {"TG000"}
