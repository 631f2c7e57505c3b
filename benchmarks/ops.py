"""`with_gradient` beside the op that people write by hand, and beside the other ways to get a square.

Each case is a forward and a backward pass. `python benchmarks/ops.py [WORD]` runs the cases that hold WORD.
"""

import importlib.util
import subprocess
import sys

import numpy as np
import tensorflow as tf
from timing import compare

import tfgrad2


def square_grad(x, dy):
    return 2 * x * dy


def by_hand(callback, fwd=np.square, slope=square_grad):
    """`tf.custom_gradient` around two callbacks, with `set_shape`."""

    @tf.custom_gradient
    def square(x):
        def grad(dy):
            dx = callback(slope, [x, dy], x.dtype)
            dx.set_shape(x.shape)
            return dx

        y = callback(fwd, [x], x.dtype)
        y.set_shape(x.shape)
        return y, grad

    return square


def py_function(function, inputs, dtype):
    return tf.py_function(lambda *xs: function(*(x.numpy() for x in xs)), inputs, dtype)


OPS = {
    "by hand": by_hand(tf.numpy_function),
    "tfgrad2": tfgrad2.with_gradient(
        np.square, lambda op, dy: square_grad(op.inputs[0], dy), vectorized=True
    ),
    "py_function": by_hand(py_function),
    "native": tf.square,
}
COLUMNS = [*OPS, "NumPy", "JAX", "PyTorch"]


def chain_gradient(op, length):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(length):
                y = op(y)
        return tape.gradient(y, x)

    return step


def numpy_alone(values, length):
    def step():
        xs = [values]
        for _ in range(length):
            xs.append(np.square(xs[-1]))
        dy = np.ones_like(xs.pop())
        for x in reversed(xs):
            dy = square_grad(x, dy)
        return dy

    return step


def with_jax(values, length, compiled):
    import jax

    def callback(function):
        def on_arrays(*xs):  # Made once: JAX compiles again for each new function.
            return function(*map(np.asarray, xs))

        return lambda *xs: jax.pure_callback(on_arrays, jax.ShapeDtypeStruct(values.shape, values.dtype), *xs)

    forward, backward = callback(np.square), callback(square_grad)
    square = jax.custom_vjp(lambda x: forward(x))
    square.defvjp(lambda x: (forward(x), x), lambda x, dy: (backward(x, dy),))

    def loss(x):
        for _ in range(length):
            x = square(x)
        return x.sum()

    step, x = jax.jit(jax.grad(loss)) if compiled else jax.grad(loss), jax.numpy.asarray(values)
    return lambda: step(x).block_until_ready()


def with_torch(values):
    import torch

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.from_numpy(np.square(x.detach().numpy()))

        @staticmethod
        def backward(context, dy):
            return torch.from_numpy(square_grad(context.saved_tensors[0].detach().numpy(), dy.numpy()))

    x = torch.tensor(values, requires_grad=True)
    return lambda: torch.autograd.grad(Square.apply(x), x, torch.ones_like(x))[0]


def signs(size):
    """Ones and minus ones, which no chain of squares overflows. A large constant array would be copied."""
    return np.resize(np.float32([1, -1]), size)


def running(size, length=1, traced=False):
    values = signs(size)
    x, wrap = tf.constant(values), tf.function if traced else lambda step: step
    contenders = {
        name: (lambda step: lambda: step(x))(wrap(chain_gradient(op, length))) for name, op in OPS.items()
    }
    contenders["NumPy"] = numpy_alone(values, length)
    if importlib.util.find_spec("jax"):
        contenders["JAX"] = with_jax(values, length, traced)
    if importlib.util.find_spec("torch") and not traced:
        contenders["PyTorch"] = with_torch(values)
    for contender in contenders.values():
        np.testing.assert_array_equal(np.asarray(contender()), 2.0**length * values)
    return compare(contenders, rounds=41)


def tracing(length, names=OPS):
    def trace(op):
        return lambda: tf.function(chain_gradient(op, length)).get_concrete_function(tf.TensorSpec([16]))

    return compare({name: trace(OPS[name]) for name in names}, rounds=31 if length <= 100 else 9)


def jacobian(traced):
    x = tf.range(256, dtype=tf.float32)

    def contender(op):
        def step():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = op(x)
            return tape.jacobian(y, x)

        step = tf.function(step) if traced else step
        np.testing.assert_array_equal(step(), np.diag(2 * x))
        return step

    return compare({name: contender(OPS[name]) for name in ("by hand", "tfgrad2", "native")}, rounds=11)


def print_peak_memory(name):
    """The rise of the resident set in one eager step on 4M elements, in MB. Linux only."""

    def status(key):
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if line.startswith(key)) / 1024

    step, x = chain_gradient(OPS[name], 1), tf.constant(signs(4_000_000))
    step(x[:300_000])  # The first call on a large array gets a copy.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the high-water mark.
    before = status("VmRSS")
    step(x)
    print(status("VmHWM") - before)


def peak_memory():
    def measure(name):
        command = [sys.executable, __file__, "--peak", name]
        return float(subprocess.run(command, check=True, capture_output=True).stdout)

    return {name: measure(name) for name in OPS} if sys.platform == "linux" else {}


CASES = {
    "eager, 16 elements": lambda: running(16),
    "eager, 4M elements": lambda: running(4_000_000),
    "eager, 4M elements, peak memory": peak_memory,
    "`tf.function`, 20 chained small ops": lambda: running(16, 20, traced=True),
    "`tf.function`, 16M elements": lambda: running(16_000_000, traced=True),
    "tracing 100 ops": lambda: tracing(100),
    "tracing 1,000 ops": lambda: tracing(1000, ["by hand", "tfgrad2", "native"]),
    "Jacobian, n = 256, eager": lambda: jacobian(traced=False),
    "Jacobian, n = 256, `tf.function`": lambda: jacobian(traced=True),
}


def main(word=""):
    tf.get_logger().setLevel("ERROR")
    print("| case | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for case, measure in CASES.items():
        found = measure() if word in case else {}
        if found:
            hand = found["by hand"]
            base = f"{hand:.0f} MB" if measure is peak_memory else f"{hand * 1e3:,.2f} ms"
            ratios = [f"{found[name] / hand:.2f}" if name in found else "" for name in COLUMNS[1:]]
            print("| " + " | ".join([case, base, *ratios]) + " |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print_peak_memory(sys.argv[2])
    else:
        main(*sys.argv[1:])
