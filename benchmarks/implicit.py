"""`implicit` with the solver's own `splu` factors, beside an adjoint that is written by hand.

The problem is `-div(k grad u) = f` on a square grid. Each time is a forward and a backward pass for `k`. Each
memory figure is the growth of a fresh process's peak in three such steps; the factors are its main part.
"""

import argparse
import multiprocessing
import resource

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf
from timing import compare

import tfgrad2


def contenders(side):
    """Functions that each return the gradient of `sum(u**2) / 2` for the conductivities of the faces."""
    tf.compat.v1.enable_eager_execution()
    step, same = scipy.sparse.diags([1.0, -1.0], [0, -1], (side + 1, side)), scipy.sparse.identity(side)
    slope = side * scipy.sparse.vstack([scipy.sparse.kron(step, same), scipy.sparse.kron(same, step)]).tocsr()
    k, f = np.random.RandomState(0).uniform(0.5, 2, slope.shape[0]), np.ones(side**2)
    times_slope = tfgrad2.linear(slope)

    def solve(k, f):
        factors = scipy.sparse.linalg.splu((slope.T @ scipy.sparse.diags(k) @ slope).tocsc())
        return factors.solve(f), factors

    def by_hand():
        u, factors = solve(k, f)
        return -(slope @ factors.solve(u, "T")) * (slope @ u)

    op = tfgrad2.implicit(
        solve,
        lambda u, k, f: times_slope.adjoint(k * times_slope(u)) - f,
        saves=True,
        linear_solver=lambda op, b, transposed: op.saved.solve(b, "T" if transposed else "N"),
        shape=f.shape,
    )

    def gradient(k, f):
        with tf.GradientTape() as tape:
            tape.watch(k)
            loss = tf.reduce_sum(op(k, f) ** 2) / 2
        return tape.gradient(loss, k)

    tensors, traced = (tf.constant(k), tf.constant(f)), tf.function(gradient)
    return {
        "adjoint by hand": by_hand,
        "implicit, eager": lambda: gradient(*tensors),
        "implicit, tf.function": lambda: traced(*tensors),
    }


def peak_growth(side, name):
    """In MiB, on Linux. A small problem runs first, so that what TensorFlow loads on first use stays out."""
    contenders(4)[name]()
    run = contenders(side)[name]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(3):
        run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def report(side, rounds):
    names = list(contenders(4))
    # Before this process grows, since a child starts with the peak of its parent.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(peak_growth, (side, name)) for name in names}
    cases = contenders(side)
    expected, *others = (case() for case in cases.values())
    for found in others:
        np.testing.assert_allclose(found, expected, atol=1e-8 * np.abs(expected).max())
    seconds = compare(cases, rounds=rounds)
    print(f"\n{side**2:,} unknowns\n{'':24}{'ms':>9}{'time / by hand':>16}{'MiB':>8}{'memory / by hand':>18}")
    for name, taken in seconds.items():
        time_ratio, memory_ratio = taken / seconds[names[0]], memory[name] / memory[names[0]]
        print(f"{name:24}{1e3 * taken:9.0f}{time_ratio:16.2f}{memory[name]:8.0f}{memory_ratio:18.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="ten times the unknowns: minutes, and 2 GiB")
    if parser.parse_args().large:
        report(810, rounds=3)
    else:
        report(256, rounds=9)
