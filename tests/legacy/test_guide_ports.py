"""No port that the migration guide recommends fails `compare`."""

import json

import pytest

from tests.guide.pages import IDIOMS

#: Their gradients are no overrides, so there is nothing to record.
WITHOUT_RULES = ("compiled_ops", "custom_gradient")
CALL = "\nrun(lambda *xs: {callee}(*xs) ** 2, *{inputs}, mode={mode!r})"

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")]


@pytest.mark.parametrize("page", [p for p in IDIOMS if p.name not in WITHOUT_RULES], ids=lambda p: p.name)
def test_the_ports_of_a_page(command, write, page):
    def program(blocks, mode):
        calls = [CALL.format(callee=t.callee, inputs=t.inputs, mode=mode) for t in page.tables]
        return write("model.py", "\n".join([*blocks, "from tfgrad2.testing import run", *calls]), header="")

    recorded = command("record", "truth.npz", program(page.before, "graph"))
    assert recorded.status == 0, recorded.err
    for port in page.drop_ins + page.idiomatic:
        done = command("compare", "--format=json", "truth.npz", program([*page.before, port], "eager"))
        assert done.status == 0, port + done.out + done.err
        words = {rule["verdict"] for rule in json.loads(done.out)}
        may_merge_ops = port in page.idiomatic and "not comparable" in " ".join(page.text.split())
        assert words <= ({"same", "ran, not comparable"} if may_merge_ops else {"same"}), port + done.out
