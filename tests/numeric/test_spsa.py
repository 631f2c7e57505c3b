import pickle

import numpy as np
import pytest

from tests.numeric.direct import backward, calls
from tests.support import assert_close
from tfgrad2 import spsa

pytestmark = pytest.mark.once

X = np.linspace(-1, 1, 64)


def passes(grad, count=3):
    return [backward(grad, np.exp, X)[0].tolist() for _ in range(count)]


def test_is_unbiased():
    x, z = np.array([1.0, -2.0, 0.5]), np.array(1 - 1j)
    grad = spsa(seed=0)
    draws = [backward(grad, lambda x, z: np.sum(x**2) + abs(z) ** 2, x, z) for _ in range(1000)]
    draws = np.array([[*dx, dz.real, dz.imag] for dx, dz in draws])
    # One draw has a deviation below 9, so the mean has one below 0.3.
    assert_close(draws.mean(axis=0), [2, -4, 1, 2, -2], rtol=0, atol=0.75)


def test_samples_are_averaged():
    assert_close(backward(spsa(samples=2000, seed=0), np.square, np.array([1.0, 1.5]))[0], [2, 3], rtol=0.1)


def test_one_element_has_no_noise():
    assert_close(backward(spsa(wrt=[1]), np.multiply, X + 1, 2.0)[1], 64.0)


@pytest.mark.parametrize("size", [1, 10_000])
def test_costs_two_calls_per_sample(size):
    assert calls(spsa(samples=3), np.multiply, np.ones(size), 2.0) == 6


def test_a_seed_starts_a_stream_that_advances():
    first, second, third = passes(spsa(seed=7))
    assert first != second != third != first
    assert passes(spsa(seed=7)) == [first, second, third]
    assert passes(spsa(seed=8))[0] not in (first, second, third)
    assert passes(spsa()) != passes(spsa())


def test_a_pickled_stream_resumes():
    grad = spsa(seed=7)
    passes(grad)
    assert passes(pickle.loads(pickle.dumps(grad))) == passes(grad)


def test_leaves_numpys_global_state_alone():
    before = pickle.dumps(np.random.get_state())
    passes(spsa())
    assert pickle.dumps(np.random.get_state()) == before
