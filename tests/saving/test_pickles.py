"""Pickles of earlier releases open, and new ones name only what need not move."""

import operator
import pickle
import pickletools

import numpy as np
import pytest

import tfgrad2
from tests.saving import pickled, pickled_2
from tests.support import ROOT, assert_close, run_python
from tfgrad2.testing import run

FIXTURE = ROOT / "tests/saving/fixtures/pickles_1.pkl"
GRADIENTS = {
    "numpy": [5, 5],
    "tf_fn": [5, 5],
    "reduce": [1, 1],
    "unknown": [5, 5],
    "probe": [5, 5],
    "finite_difference": [3, 12],
    "spsa": [1, 1],
    "reverse_gradient": [-1, -1],
    "straight_through": [1, 0],
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("age", ["released", "new"])
def test_a_pickle_opens_with_its_gradient(name, age):
    data = FIXTURE.read_bytes() if age == "released" else pickle.dumps(pickled.make())
    _, (dx,) = run(pickle.loads(data)[name], np.array([1.0, 2.0]), mode="eager")
    assert_close(dx, GRADIENTS[name], rtol=0.1 if name == "spsa" else 1e-6)


@pytest.fixture(scope="module")
def second_release():
    return pickle.loads(FIXTURE.with_name("pickles_2.pkl").read_bytes())


@pytest.mark.parametrize("name", pickled_2.FUNCTIONS)
def test_a_function_of_the_second_release(name, second_release):
    _, (dx,) = run(pickle.loads(second_release[name]), np.array([1.0, 2.0]), mode="eager")
    assert_close(dx, pickled_2.FUNCTIONS[name][1])


@pytest.mark.parametrize("name", pickled_2.SCOPES)
def test_a_scope_of_the_second_release(name, second_release):
    _, (dx,) = run(pickle.loads(second_release[name])(pickled_2.negated_relu), [1.0, 2.0], mode="eager")
    assert_close(dx, pickled_2.SCOPES[name][1])


@pytest.mark.parametrize("name", pickled_2.FORWARDS)
def test_a_forward_of_the_second_release(name, second_release):
    assert_close(pickle.loads(second_release[name])(np.array([1.0, 2.0])), pickled_2.FORWARDS[name][1])


@pytest.mark.once
@pytest.mark.parametrize("line", FIXTURE.with_name("homes.txt").read_text(encoding="utf-8").splitlines()[1:])
def test_public_names_are_found_where_releases_defined_them(line):
    module, *names = line.split()
    for name in names:
        reference = f"c{module}\n{name.rpartition('.')[2]}\n.".encode()
        assert pickle.loads(reference) is operator.attrgetter(name)(tfgrad2)


@pytest.mark.once
def test_a_released_pickle_opens_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(sorted(pickle.load(open(sys.argv[1], 'rb'))))"
    assert run_python(code, FIXTURE).splitlines()[-1] == str(sorted(GRADIENTS))


def test_new_pickles_name_only_homes_that_stay():
    named = tfgrad2.straight_through(pickled.rounded, (0, 1), export_name="tests.pickled")
    texts = {arg for _, arg, _ in pickletools.genops(pickle.dumps([pickled.make(), named], 4))}
    modules = {text for text in texts if isinstance(text, str) and text.startswith("tfgrad2")}
    assert modules == {"tfgrad2", "tfgrad2._base.pickles", "tfgrad2.core", "tfgrad2.shapes.rules"}
