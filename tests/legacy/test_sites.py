"""Under `--strict` every wrong port fails, and no right port is said to differ."""

import json

import pytest

from tests.legacy import sites
from tests.legacy.conftest import HERE
from tests.support import TF
from tfgrad2.cli import main

#: Written on TF 1.15.5 by `tfgrad2 record FILE sites.py graph NAMES`. Never write them again.
STORED = {
    1: (HERE / "fixtures/sites_format_1.npz", "weight layers callback rounding"),  # By commit ba5dc85.
    2: (HERE / "fixtures/sites_format_2.npz", "weight layers callback python_defun nested_defun rounding"),
}
PORTS = {
    f"{old}:{kind}:{name}": verdict
    for kind, table in (("right", sites.RIGHT), ("wrong", sites.WRONG))
    for old, ports in table.items()
    for name, (_, verdict) in ports.items()
}
#: What these show depends on how the mode and the release run a backward pass.
IN_EVERY_MODE = [
    "weight:right:multiply",
    "weight:wrong:sign",
    "layers:right:function",
    "layers:wrong:one lost",
    "callback:wrong:forward",
    "python_defun:wrong:forward",
    "nested_defun:right:Defun",
]

pytestmark = pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("records")


@pytest.fixture
def check(command, folder):
    def check(port, mode):
        old = port.partition(":")[0]
        file = folder / f"{old}.npz"
        assert file.exists() or main(["record", str(file), sites.__file__, "graph", old]) == 0
        done = command("compare", "--strict", "--format=json", file, sites.__file__, mode, port)
        assert done.out, done.err
        (rule,) = json.loads(done.out)
        assert (rule["verdict"], done.status) == (PORTS[port], int(PORTS[port] != "same")), rule["detail"]
        assert done.err.splitlines()[-1] == f"1 rule: 1 {PORTS[port]}."
        return rule

    return check


@pytest.mark.once
@pytest.mark.parametrize("port", [port for port in PORTS if port not in IN_EVERY_MODE])
def test_the_verdict_of_a_port(check, port):
    check(port, "eager")


@pytest.mark.parametrize("port", IN_EVERY_MODE)
def test_the_verdict_in_every_mode(check, port, mode):
    check(port, mode)


@pytest.mark.skipif(TF == (2, 0), reason="on 2.0 the gradient of a loop cannot capture the old form's weight")
def test_a_loop_body_counts_once(check, mode):
    port = (
        "recipe" if "function" in mode else "map"
    )  # Old releases let no rule in such a loop read a variable.
    rule = check(f"loop:right:{port}", mode)
    assert (rule["recorded_reach"], rule["reach"]) == (
        [1],
        {"eager": [2], "tape_over_function": None}.get(mode, [1]),
    )


@pytest.mark.once
def test_fewer_places_gives_both_counts_and_fails_only_under_strict(check, command, folder):
    rule = check("layers:wrong:one lost", "eager")
    assert (rule["recorded_reach"], rule["reach"]) == ([4], [3])
    done = command("compare", folder / "layers.npz", sites.__file__, "eager", "layers:wrong:one lost")
    assert done.status == 0
    assert done.out.endswith("it ran for 4 ops in a backward pass, and in the port for 3 ops\n")


@pytest.mark.parametrize(
    ("version", "verdicts"),
    [
        (1, ["ran, not comparable", "same", "same", "same"]),  # It has no reads, reach or forwards.
        (2, ["same", "same, in fewer places", "differs", "same", "same", "same"]),
    ],
)
def test_a_stored_file_of_each_format(command, version, verdicts):
    file, names = STORED[version]
    wrong = {"layers": "one lost", "callback": "forward"}
    ports = [
        f"{old}:wrong:{wrong[old]}" if old in wrong else f"{old}:right:{next(iter(sites.RIGHT[old]))}"
        for old in names.split()
    ]
    done = command("compare", "--format=json", file, sites.__file__, "eager", *ports)
    assert [rule["verdict"] for rule in json.loads(done.out)] == verdicts
