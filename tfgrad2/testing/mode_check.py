"""`check_modes`: does a function give the same numbers in every mode?"""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrad2 import structure
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.numeric.layout import Array, epsilon, subscript
from tfgrad2.numeric.stochastic import streams_held
from tfgrad2.testing import programs
from tfgrad2.testing.modes import MODES, Observation, _value, available_modes, observe
from tfgrad2.testing.subject import is_floating


def check_modes(fn: Callable[..., Any], *inputs: Any, modes: Iterable[str] | None = None) -> None:
    """Run `fn` in every mode, and compare its values, static shapes and gradients.

    No ground truth is needed, so this also suits gradients that are wrong on purpose.

    >>> tfgrad2.testing.check_modes(lambda x: tf.nn.softmax(x * x), [1.0, 2.0])

    Args:
        fn: A repeatable function of tensors. If it closes over eager variables or tensors, which a
            `tf.compat.v1` graph cannot read, the mode "graph" is left out, with a warning.
        *inputs: As for `run`. Only their gradients are compared, for a random `dy`.
        modes: Some of `MODES`, none of which is then left out. By default, all that this process can run.

    Raises:
        AssertionError: Modes differ, or `fn` fails in one. The message has a row for each mode.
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

    def attempt(mode: str, dy: Any) -> Observation | Exception:
        try:
            return observe(lambda *xs: function(list(xs)), tuple(leaves), mode, dy)
        except Exception as error:
            return error

    for leaf in leaves:
        _value(leaf)  # A bad input is the caller's error, not that of a mode.
    with streams_held():
        # Ones would hide whatever cancels in a sum, and only a first run shows the shape of dy.
        sample = next(
            (r for r in (attempt(mode, None) for mode in chosen) if isinstance(r, Observation)), None
        )
        dy = None if sample is None else _random_like(sample.outputs)
        results = {mode: attempt(mode, dy) for mode in chosen}
        notes = []
        if isinstance(results.get("graph"), Exception) and _closes_over_eager_values(function, leaves):
            notes.append(_CLOSURE)
            if modes is None:
                del results["graph"]
                warnings.warn(f"check_modes left out the mode 'graph'. {_CLOSURE}", stacklevel=2)
        working = {mode: _items(r, names) for mode, r in results.items() if isinstance(r, Observation)}
        rows = [row for row in _rows(working) if row.differs]
        errors = {mode: r for mode, r in results.items() if isinstance(r, Exception)}
        if not rows and not errors:
            return
        for mode in list(working)[:1]:
            again = attempt(mode, dy)
            if isinstance(again, Exception) or any(
                row.differs for row in _rows({mode: working[mode], "again": _items(again, names)})
            ):
                notes.append(
                    f"fn also differs between two runs in {mode}. Fix its seeds, and build layers outside it."
                )
    raise AssertionError(_report(list(results), rows, errors, notes)) from next(iter(errors.values()), None)


_CLOSURE = (
    "fn closes over eager variables or tensors, such as a layer's weights, which a tf.compat.v1 graph cannot "
    "read. Pass them as inputs, or leave 'graph' out of modes=."
)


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
            program.gradients([dy for dy in dys if dy is not None])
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


def _closes_over_eager_values(function: programs.Function, leaves: list[Any]) -> bool:
    specs = [tf.TensorSpec(value.shape, value.dtype) for value in map(_value, leaves)]
    try:
        traced = tf.function(lambda *xs: function(list(xs)), autograph=False).get_concrete_function(*specs)
    except Exception:
        return False
    return bool(list(traced.graph.captures))


class _Item(NamedTuple):
    """An output or a gradient in one mode."""

    value: Array
    static_shape: Any


class _Row(NamedTuple):
    title: str
    cells: dict[str, str]
    differs: bool = True


def _items(seen: Observation, names: list[str]) -> dict[str, _Item]:
    titles = [*structure.paths(seen.outputs, "outputs"), *(f"gradient of {name}" for name in names)]
    values = structure.flatten((seen.outputs, seen.gradients))
    return dict(zip(titles, map(_Item, values, seen.output_shapes + seen.gradient_shapes)))


def _rows(modes: dict[str, dict[str, _Item]]) -> Iterator[_Row]:
    for title in dict.fromkeys(title for items in modes.values() for title in items):
        found = {mode: items.get(title, _Item(None, None)) for mode, items in modes.items()}
        values = {mode: item.value for mode, item in found.items()}
        is_gradient = title.startswith("gradient")
        present = {mode: value for mode, value in values.items() if value is not None}
        # TensorFlow itself gives None in one mode where it gives zeros in another.
        if not present or (is_gradient and not any(value.astype(bool).any() for value in present.values())):
            continue
        forms = {mode: "None" if v is None else f"{v.dtype} of shape {v.shape}" for mode, v in values.items()}
        if len(set(forms.values())) > 1:
            yield _Row(title, forms)
            continue
        yield from _value_rows(title, values)
        yield _shape_row(title, found, is_gradient)


def _value_rows(title: str, values: dict[str, Array]) -> Iterator[_Row]:
    first, *others = values.values()
    gaps = np.max([np.zeros(first.shape), *(_gaps(first, other) for other in others)], axis=0)
    if gaps.any():
        index = np.unravel_index(np.argmax(gaps), gaps.shape) if gaps.ndim else ()
        yield _Row(title + subscript(index), {mode: str(value[index]) for mode, value in values.items()})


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


def _shape_row(title: str, found: dict[str, _Item], is_gradient: bool) -> _Row:
    """Eager shapes are always known, and TensorFlow's own gradients often lose theirs in a graph."""
    differs = not all(item.static_shape.is_compatible_with(item.value.shape) for item in found.values())
    if not is_gradient:
        traced = [item.static_shape for mode, item in found.items() if mode in MODES[1:]]
        differs |= any(shape.ndims is None or shape.as_list() != traced[0].as_list() for shape in traced)
    shapes = {mode: item.static_shape for mode, item in found.items()}
    cells = {
        mode: "unknown rank" if s.ndims is None else str(tuple(s.as_list())) for mode, s in shapes.items()
    }
    return _Row(f"static shape of {title}", cells, differs)


def _report(modes: list[str], rows: list[_Row], errors: dict[str, Exception], notes: list[str]) -> str:
    shown = rows[:4]
    table = [["mode", *(row.title for row in shown)]]
    table += [[mode, *(row.cells.get(mode, "") for row in shown)] for mode in modes]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  " + "  ".join(map(str.ljust, cells, widths)) for cells in table]
    for line, mode in enumerate(modes, 1):
        if mode in errors:
            message = getattr(errors[mode], "message", None) or str(errors[mode])
            lines[line] = f"  {mode:{widths[0]}}  raised {type(errors[mode]).__name__}: {_brief(message)}"
        elif not rows:
            lines[line] += "  ran"
    if len(rows) > len(shown):
        lines.append(f"Also different: {', '.join(row.title for row in rows[len(shown) :])}.")
    headline = f"fn fails in {', '.join(errors)}." if errors else "fn differs between modes."
    return "\n".join([headline, *(line.rstrip() for line in lines), *notes])


def _brief(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
