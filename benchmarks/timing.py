"""Timing that is fair on a noisy machine: contenders take turns, and medians are compared."""

import statistics
import time


def compare(contenders, rounds=21, least=0.02):
    """The median seconds per call of each named function.

    Each round times every contender once, starting from a different one. A fast function is repeated until a
    turn lasts about `least` seconds.
    """
    repeats = {}
    for name, function in contenders.items():
        function()  # Tracing and first-use costs stay out.
        repeats[name] = max(1, int(least / _seconds(function, 1)))
    names = list(contenders)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(_seconds(contenders[name], repeats[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


def _seconds(function, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats
