"""`finite_difference` beside a plain Python loop and SciPy's `approx_fprime`.

Run `python benchmarks/numeric.py` on an otherwise idle machine with two cores or more. Every tfgrad2
figure is a whole eager forward and backward pass.
"""

import functools
import math
import time

import loky
import numpy as np
import scipy.optimize
import tensorflow as tf
from timing import compare

import tfgrad2

STEP = 1e-6


def plain_loop(f, x):
    gradient = np.empty_like(x)
    for i in range(x.size):
        above, below = x.copy(), x.copy()
        above[i] += STEP
        below[i] -= STEP
        gradient[i] = (f(above) - f(below)) / (2 * STEP)
    return gradient


def taped(f, x, step=STEP, **options):
    op = tfgrad2.with_gradient(f, tfgrad2.finite_difference(step, **options), shape=(), name="f")
    x = tf.constant(x)

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        return tape.gradient(y, x).numpy()

    return gradient


def report(title, f, x, variants, rounds):
    cases = {
        "plain loop": lambda: plain_loop(f, x),
        "tfgrad2": taped(f, x),
        "tfgrad2, checked step": taped(f, x, step=None),
        **{f"tfgrad2, {name}": taped(f, x, **options) for name, options in variants.items()},
        "approx_fprime (forward)": lambda: scipy.optimize.approx_fprime(x, f, STEP),
        "tfgrad2, forward": taped(f, x, method="forward"),
    }
    expected = plain_loop(f, x)
    for case in cases.values():  # This also starts the workers.
        np.testing.assert_allclose(case(), expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max())
    seconds = compare(cases, rounds)
    print(f"\n{title}\n{'':28}{'ms':>9}{'speed / plain loop':>21}{'speed / tfgrad2':>18}")
    for name, taken in seconds.items():
        loop, serial = seconds["plain loop"] / taken, seconds["tfgrad2"] / taken
        print(f"{name:28}{1e3 * taken:9.1f}{loop:21.2f}{serial:18.2f}")


def simulate(x, repeats):
    values = x.tolist()
    return sum(math.sin(value + i / repeats) for i in range(repeats) for value in values) / repeats


def calibrated(x, seconds):
    start = time.perf_counter()
    simulate(x, 20_000)
    return functools.partial(simulate, repeats=int(20_000 * seconds / (time.perf_counter() - start)))


def rosenbrock(x):
    return np.sum(100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2, axis=-1)


def report_unwatched(rounds):
    """One parameter beside 500 constant values. A tape that watches the data too shows what is saved."""
    calls = []

    def misfit(data, rate):
        calls.append(None)
        return np.sum((np.exp(-rate * data) - 0.5) ** 2)

    data, rate = tf.constant(np.linspace(0, 1, 500)), tf.Variable(0.7, dtype=tf.float64)

    def case(watched, **options):
        op = tfgrad2.with_gradient(misfit, tfgrad2.finite_difference(**options), shape=())

        def gradient():
            with tf.GradientTape() as tape:
                tape.watch(watched)
                y = op(data, rate)
            return tape.gradient(y, rate).numpy()

        return gradient

    cases = {"wrt=[1]": case([], wrt=[1]), "data not watched": case([]), "data watched": case([data])}
    seconds = compare(cases, rounds)
    print(f"\nOne parameter and 500 data\n{'':28}{'ms':>9}{'time / wrt=[1]':>21}{'calls of fwd':>18}")
    for name, gradient in cases.items():
        np.testing.assert_allclose(gradient(), cases["wrt=[1]"](), rtol=1e-6)
        calls.clear()
        gradient()
        print(f"{name:28}{1e3 * seconds[name]:9.1f}{seconds[name] / seconds['wrt=[1]']:21.2f}{len(calls):18}")


def main():
    tf.compat.v1.enable_eager_execution()
    report_unwatched(rounds=15)
    x = np.linspace(0.1, 0.9, 32)
    with loky.ProcessPoolExecutor(2) as pool:
        variants = {"two processes": {"executor": pool}}
        report("20 ms of pure Python, 32 inputs", calibrated(x, 0.02), x, variants, rounds=5)
    x = np.linspace(0.1, 0.9, 1000)
    # Stacks save only the cost of calling, so the gain depends on its share in a function's time.
    cheap = {
        "A weighted sum": lambda v: v @ x,
        "A sum of squares": lambda v: np.sum(v * v, axis=-1),
        "Rosenbrock's function": rosenbrock,
        "A standard deviation": lambda v: np.std(v, axis=-1),
    }
    for name, f in cheap.items():
        report(f"{name}, 1,000 inputs", f, x, {"vectorized": {"vectorized": True}}, rounds=15)


if __name__ == "__main__":
    main()
