"""`check_modes`: does a function give the same numbers in every mode?"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.gradients.numeric.layout import Array, epsilon, subscript
from tfgrad2.gradients.numeric.stochastic import streams_held
from tfgrad2.testing import programs
from tfgrad2.testing.modes import MODES, Mode, Observation, available_modes, is_floating, observe, value_of

_COLUMNS = 4
_UNKNOWN = "unknown rank"
_CLOSURE = (
    "fn closes over eager variables or tensors, such as a layer's weights, which a tf.compat.v1 graph cannot "
    "read. Pass them as inputs, or leave 'graph' out of modes=."
)


def check_modes(fn: Callable[..., Any], *inputs: Any, modes: Iterable[Mode] | None = None) -> None:
    """Run `fn` in every mode, and compare its values, static shapes and gradients.

    No ground truth is needed, so this also suits gradients that are wrong on purpose.

    >>> tfgrad2.testing.check_modes(lambda x: tf.nn.softmax(x * x), [1.0, 2.0])

    Args:
        fn: A repeatable function of tensors. If it closes over eager variables or tensors, which a
            `tf.compat.v1` graph cannot read, the mode "graph" is left out, with a warning.
        *inputs: As for `run`. Their gradients are compared for a random `dy`, and so are those of the
            trainable variables that `fn` closes over.
        modes: Some of `MODES`, none of which is then left out. By default, all that this process can run.

    Raises:
        AssertionError: Modes differ, or `fn` fails in one. The message has a row for each mode.
        ContractError: An input or `modes` is not valid.
        UnsupportedError: A mode in `modes` needs eager execution, which is off.
    """
    __tracebackhide__ = True
    chosen = _choose(modes)
    function, leaves, names = programs.flat(fn, inputs)
    if available_modes() == ("graph",):
        _run_in_default_graph(function, leaves)
        if modes is None:
            warnings.warn(
                "check_modes ran fn in the mode 'graph', but compared nothing: the other modes need eager "
                "execution. Call tf.compat.v1.enable_eager_execution() at start-up, outside any graph.",
                stacklevel=2,
            )
        return

    values = [value_of(leaf) for leaf in leaves]  # A bad input is the caller's error, not that of a mode.
    weights = _weights(function, leaves, values)
    names += [f"closed-over variable {i} ({weight.name})" for i, weight in enumerate(weights)]

    def attempt(mode: str, dy: Any) -> Observation | Exception:
        try:
            return observe(lambda *xs: function(list(xs)), tuple(leaves), mode, dy, weights)
        except Exception as error:
            return error

    with streams_held():
        # Ones would hide whatever cancels in a sum, and only a first run shows the shape of dy.
        samples = (attempt(mode, None) for mode in chosen)
        dy = next((_random_like(r.outputs) for r in samples if isinstance(r, Observation)), None)
        results = {mode: attempt(mode, dy) for mode in chosen}
        notes = []
        if isinstance(results.get("graph"), Exception) and (weights or _captures(function, values)):
            notes.append(_CLOSURE)
            if modes is None:
                del results["graph"]
                warnings.warn(f"check_modes left out the mode 'graph'. {_CLOSURE}", stacklevel=2)
        working = {mode: r for mode, r in results.items() if isinstance(r, Observation)}
        errors = {mode: r for mode, r in results.items() if isinstance(r, Exception)}
        found = _differences(working, names)
        if not found and not errors:
            return
        for mode in list(working)[:1]:
            again = attempt(mode, dy)
            if isinstance(again, Exception) or _differences({"first": working[mode], "again": again}, names):
                notes.append(f"fn also differs between two runs in {mode}. Fix its seeds and its state.")
    raise AssertionError(_report(list(results), found, errors, notes)) from next(iter(errors.values()), None)


def _choose(modes: Iterable[str] | None) -> list[str]:
    if modes is None:
        return list(available_modes())
    asked = [modes] if isinstance(modes, str) else list(modes)
    if not asked or not set(asked) <= set(MODES):
        raise ContractError(f"check_modes: modes= must list some of {', '.join(MODES)}, but is {asked!r}.")
    if not set(asked) <= set(available_modes()):
        raise UnsupportedError(
            f"check_modes: modes={asked!r} needs eager execution. "
            "Call tf.compat.v1.enable_eager_execution() at start-up."
        )
    return [mode for mode in MODES if mode in asked]


def _run_in_default_graph(function: programs.Function, leaves: list[Any]) -> None:
    try:
        with programs.prepared(function, leaves) as program:
            dys = structure.flatten(_random_like(program.outputs(program.values)))
            program.gradients([dy for dy in dys if dy is not None], None)
    except Exception as error:
        raise AssertionError(_report(["graph"], [], {"graph": error}, [])) from error


def _random_like(outputs: Any) -> Any:
    random = np.random.RandomState(0)

    def draw(y: Any) -> Any:
        if not is_floating(y):
            return None
        # Positive, so that gradients which are sums over outputs do not cancel down to their rounding.
        real, imaginary = random.uniform(0.25, 1.75, (2, *y.shape))
        return np.asarray(real + 1j * imaginary if y.dtype.kind == "c" else real).astype(y.dtype)

    return structure.map_leaves(draw, outputs)


def _weights(function: programs.Function, leaves: list[Any], values: list[Array]) -> list[Any]:
    """The trainable variables that `function` closes over. This call also builds Keras layers."""
    xs = [
        tf.Variable(value, trainable=False) if isinstance(leaf, tf.Variable) else tf.constant(value)
        for leaf, value in zip(leaves, values)
    ]
    # An exception comes again in the mode "eager", which reports it.
    with tf.GradientTape() as tape, contextlib.suppress(Exception):
        function(xs)
    return list(tape.watched_variables())


def _captures(function: programs.Function, values: list[Array]) -> bool:
    """Whether `function` closes over eager values of any kind."""
    specs = [tf.TensorSpec(value.shape, value.dtype) for value in values]
    try:
        traced = tf.function(lambda *xs: function(list(xs)), autograph=False).get_concrete_function(*specs)
    except Exception:
        return False
    return bool(list(traced.graph.captures))


class _Item(NamedTuple):
    """An output or a gradient in one mode."""

    value: Array
    static_shape: Any


class _Difference(NamedTuple):
    """A column of the table."""

    title: str
    cells: dict[str, str]


def _differences(observations: dict[str, Observation], names: list[str]) -> list[_Difference]:
    """`names` are those of the gradients' leaves."""
    items: dict[str, dict[str, _Item]] = {}
    for mode, seen in observations.items():
        titles = [*structure.paths(seen.outputs, "outputs"), *(f"gradient of {name}" for name in names)]
        values = structure.flatten((seen.outputs, seen.gradients))
        for title, value, shape in zip(titles, values, seen.output_shapes + seen.gradient_shapes):
            items.setdefault(title, dict.fromkeys(observations, _Item(None, None)))[mode] = _Item(
                value, shape
            )
    return [difference for title, found in items.items() for difference in _compare(title, found)]


def _compare(title: str, found: dict[str, _Item]) -> Iterator[_Difference]:
    values = {mode: item.value for mode, item in found.items()}
    present = [value for value in values.values() if value is not None]
    is_gradient = title.startswith("gradient")
    # TensorFlow itself gives None in one mode where it gives zeros in another.
    if not present or (is_gradient and not any(np.any(value.astype(complex)) for value in present)):
        return
    forms = {mode: "None" if v is None else f"{v.dtype} of shape {v.shape}" for mode, v in values.items()}
    if len(set(forms.values())) > 1:
        yield _Difference(title, forms)
        return
    gaps = np.max([_gaps(present[0], other) for other in present], axis=0)
    if gaps.any():
        index = np.unravel_index(np.argmax(gaps), gaps.shape) if gaps.ndim else ()
        yield _Difference(title + subscript(index), {mode: str(v[index]) for mode, v in values.items()})
    if _static_shapes_differ(found, is_gradient):
        yield _Difference(
            f"static shape of {title}", {m: _show(item.static_shape) for m, item in found.items()}
        )


def _gaps(a: Array, b: Array) -> Array:
    """How far elements differ; 0 within what TensorFlow's graph optimiser may change by reordering."""
    if a.dtype == object:  # A Session returns text that was fed as text, not as bytes.
        a, b = (np.vectorize(tf.compat.as_bytes, [object])(each) for each in (a, b))
    if not is_floating(a):
        return np.asarray(a != b, float)
    tolerance = np.sqrt(epsilon(a.dtype))
    a, b = (each.astype(np.complex128 if each.dtype.kind == "c" else np.float64) for each in (a, b))
    sizes = np.abs(a[np.isfinite(a)])
    with np.errstate(invalid="ignore"):
        close = np.isclose(b, a, tolerance, tolerance * sizes.mean() if sizes.size else 0.0, equal_nan=True)
        return np.where(close, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf))


def _static_shapes_differ(found: dict[str, _Item], is_gradient: bool) -> bool:
    """Eager shapes are always known, and TensorFlow's own gradients often lose theirs in a graph."""
    if not all(item.static_shape.is_compatible_with(item.value.shape) for item in found.values()):
        return True
    traced = {_show(item.static_shape) for mode, item in found.items() if mode in MODES[1:]}
    return not is_gradient and (len(traced) > 1 or _UNKNOWN in traced)


def _show(shape: Any) -> str:
    return _UNKNOWN if shape.ndims is None else str(tuple(shape.as_list()))


def _report(
    modes: list[str], found: list[_Difference], errors: dict[str, Exception], notes: list[str]
) -> str:
    shown, rest = found[:_COLUMNS], found[_COLUMNS:]
    table = [["mode", *(difference.title for difference in shown)]]
    table += [[mode, *(difference.cells.get(mode, "") for difference in shown)] for mode in modes]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  " + "  ".join(map(str.ljust, cells, widths)) for cells in table]
    for line, mode in enumerate(modes, 1):
        if mode in errors:
            message = getattr(errors[mode], "message", None) or str(errors[mode])
            lines[line] = f"  {mode:{widths[0]}}  raised {type(errors[mode]).__name__}: {_brief(message)}"
        elif not found:
            lines[line] += "  ran"
    if rest:
        lines.append(f"Also different: {', '.join(difference.title for difference in rest)}.")
    headline = f"fn fails in {', '.join(errors)}." if errors else "fn differs between modes."
    return "\n".join([headline, *(line.rstrip() for line in lines), *notes])


def _brief(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
