"""NumPy code on one example, with every result checked. Whatever is static is worked out once, at the start.

Under `vectorized=True`, each operand and each result has the extra leading dimensions `lead`.
"""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from tfgrad2._base import structure
from tfgrad2._base.user_functions import is_tf_fn, unmarked
from tfgrad2._op import arrays, batches, closures, results, saved
from tfgrad2._op.call import Call
from tfgrad2._op.on_arrays import OnArrays
from tfgrad2._op.results import Forward, fresh
from tfgrad2._tf import tape
from tfgrad2.errors import ContractError
from tfgrad2.op import DerivedGradient, Op
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape, Spec

#: The ways in which code that calls only NumPy can get round the read-only flag, or reach other code.
_WRITERS = frozenset(
    {"__array_interface__", "accumulate", "at", "base", "ctypes", "ctypeslib", "data", "flags", "forward"}
    | {"instance", "lib", "permuted", "reduceat", "saved", "setflags", "shuffle"}
)
_SHAPE = operator.attrgetter("shape")


def _bytes_of(shape: Any, dtype: Any) -> int:
    return functools.reduce(operator.mul, shape, dtype.itemsize)


class Usual(NamedTuple):
    """What `shortcut` needs of an example whose operands and result are bare arrays of known shapes."""

    shapes: list[Shape]
    result: tuple[Shape, Any]
    #: Runs the user's code on the operands.
    call: Callable[..., Any]
    #: `finish([what it returned], operands)` does all the checks, and gives the results.
    finish: Callable[[list[Any], list[Any]], list[Any]]


class Example:
    """What the roles share: each is called as `(operands, lead)`, and returns the results."""

    dtypes: list[Any]

    def __init__(self, call: Call, role: str) -> None:
        self.call, self.role, self.name = call, role, call.name
        self.inputs: list[Spec] = structure.flatten(call.inputs)
        self.outputs: list[Spec] = structure.flatten(call.outputs)
        self.build_inputs = structure.builder(call.inputs)
        self.function, self.compute_dtype = self.code(role), call.definition.compute_dtype
        if isinstance(self.function, OnArrays):
            self.compute_dtype = None
        self.forward = Forward(
            call.name, self.code("fwd"), call.bound, call.keywords, call.definition.saves, call.outputs
        )

    def __call__(self, operands: Sequence[Any], lead: tuple[int, ...]) -> list[Any]:
        given = list(map(arrays.shielded, operands))
        for array in given:
            if array.base is not None:
                return self.run_on_views(given, lead)
        return self.run(given, lead)

    def run(self, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        raise NotImplementedError

    def usual(self) -> Usual | None:
        raise NotImplementedError

    def is_usual(self) -> bool:
        """Whether the call has only bare, small floating arrays of known shapes, and one output."""
        call, specs = self.call, self.inputs + self.outputs
        if self.compute_dtype is not None or call.definition.saves or call.bound or call.all_keywords():
            return False
        return (
            all(map(structure.is_leaf, (*call.inputs, call.outputs)))
            and all(dims.is_known(spec.shape) and arrays.is_differentiable(spec.dtype) for spec in specs)
            and all(_bytes_of(spec.shape, spec.dtype) <= arrays.COPIED_BYTES for spec in specs)
        )

    def run_on_views(self, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        """`run` on large tensors, which LAPACK, ctypes and `ufunc.at` change although they are read-only.

        Code that may do so is watched. Its first call gets copies, and so do all others once it has written.
        """
        code = functools.partial(self.function, *self.call.bound, **self.call.keywords)
        if closures.is_confined(code, ("numpy", "math"), lambda v: type(v) is np.ndarray, _WRITERS):
            return self.run(operands, lead)
        findings, key = self.call.definition.findings, ("writes", self.role)
        if findings.get(key):
            return self.run(list(map(arrays.read_only_copy, operands)), lead)
        is_first = key not in findings
        given = list(map(arrays.read_only_copy, operands)) if is_first else operands
        large = [array for array in given if array.nbytes > arrays.COPIED_BYTES]
        before = list(map(arrays.checksum, large))
        found = self.run(given, lead)
        findings[key] = before != list(map(arrays.checksum, large))
        if findings[key] and not is_first:
            raise ContractError(
                f"{self.name}: {self.role} wrote to a read-only argument, and so has changed the caller's "
                "tensor or variable. Work on a .copy(), and leave out options such as overwrite_a=True."
            )
        return found

    def widened(self, values: list[Any]) -> list[Any]:
        """The values as `compute_dtype=` has the user's code see them."""
        return [arrays.in_precision(value, self.compute_dtype) for value in values]

    def shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        """The results' shapes, from the operands'."""
        raise NotImplementedError

    def code(self, role: str) -> Any:
        function = getattr(self.call.definition, role)
        return OnArrays(unmarked(function)) if is_tf_fn(function) else function

    def private(self, found: list[Any], place: int, leaf: int, dtype: Any) -> Any:
        """`found[place]` in memory that user code cannot reach, as `dtype`."""
        try:
            if type(found[place]) is np.ndarray:
                if found[place].dtype is dtype and not dtype.hasobject:
                    return arrays.take(found, place)
                if found[place].dtype != dtype:
                    return arrays.cast(found[place], dtype)
            return arrays.cast(arrays.take(found, place), dtype)
        except ValueError as error:
            raise self.call.dtype_error(
                self.role, leaf, str(error), arrays.is_complex(found[place])
            ) from None

    def aligned(self, inputs: list[Any], lead: tuple[int, ...]) -> list[Any]:
        """The inputs with axes of size 1 after `lead`, so that they broadcast as their examples do."""
        core_ranks = self.call.core_ranks() if lead and len(inputs) > 1 else None
        if core_ranks is None:
            return inputs
        ranks = [array.ndim - rank for array, rank in zip(inputs, core_ranks)]
        skip = (slice(None),) * len(lead)
        return [array[skip + (None,) * (max(ranks) - rank)] for array, rank in zip(inputs, ranks)]

    def shape_error(self, leaf: int, got: Any, lead: tuple[int, ...], shape: Shape) -> ContractError:
        promise = f" after the leading dimensions {lead}, as vectorized=True promises" if lead else ""
        return self.call.shape_error(self.role, leaf, got, dims.show(shape) + promise)


class Primal(Example):
    """From the inputs to the outputs, and then the saved object."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, "fwd")
        self.saves = call.definition.saves
        self.dtypes = [spec.dtype for spec in self.outputs] + [np.dtype(object)] * self.saves
        self.latest = [spec.shape for spec in self.inputs], [spec.shape for spec in self.outputs]

    def run(self, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        inputs, depth = operands[: len(self.inputs)], len(lead)
        shapes = [array.shape[depth:] for array in inputs] if lead else list(map(_SHAPE, inputs))
        known, expected = self.latest
        if shapes != known:
            expected = self.output_shapes(shapes)
        if lead:
            inputs = self.aligned(inputs, lead)
        if self.compute_dtype is not None:
            inputs = self.widened(inputs)
        found = self.watching(self.forward.run, self.build_inputs(inputs))
        kept = [found.pop()] if self.saves else None
        self.check(found, expected, lead)
        return found if kept is None else [*found, saved.box(saved.Saved(kept, inputs))]

    def usual(self) -> Usual | None:
        if not self.is_usual():
            return None
        function, (shapes, expected) = self.function, self.latest

        def watched(*inputs: Any) -> Any:
            return self.watching(lambda inputs: function(*inputs), inputs)

        def finish(returned: list[Any], _: list[Any]) -> list[Any]:
            return self.check(self.forward.leaves(returned.pop()), expected, ())

        reads_nothing = closures.are_libraries(closures.reached(function)[0])
        return Usual(shapes, (expected[0], self.dtypes[0]), function if reads_nothing else watched, finish)

    def watching(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        result, variables = tape.with_trainable_reads(function, inputs)
        if variables:
            raise self.call.variable_error(variables)
        return result

    def check(self, found: list[Any], expected: list[Shape], lead: tuple[int, ...]) -> list[Any]:
        """Make the outputs private, in place, and check their dtypes and shapes."""
        depth = len(lead)
        for index, shape in enumerate(expected):
            found[index] = self.private(found, index, index, self.dtypes[index])
            got = found[index].shape
            if (lead or got != shape) and (got[:depth] != lead or not dims.compatible(got[depth:], shape)):
                raise self.shape_error(index, got, lead, shape)
        if len(found) > 1 or expected[0] != got:
            self.call.check_results([array.shape for array in found])
        return found

    def shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        return [*self.output_shapes(list(operands[: len(self.inputs)])), *[()] * self.saves]

    def output_shapes(self, inputs: list[Shape]) -> list[Shape]:
        known, shapes = self.latest
        if inputs != known:
            shapes = [spec.shape for spec in structure.flatten(self.call.declare(inputs))]
            # The graph was built on the static shapes, so they hold too.
            for index, (now, then) in enumerate(zip(shapes, self.outputs)):
                if not dims.compatible(now, then.shape):
                    problem = (
                        f"is declared as {now} now, but as {then.shape} when the graph was built. Fix shape=."
                    )
                    raise self.call.result_error("fwd", index, problem)
                shapes[index] = dims.merge(now, then.shape)
            self.latest = inputs, shapes
        return shapes


class Derivative(Example):
    """From the inputs, outputs, saved values and seeds, to the gradients or the tangents.

    Seeds and results exist for floating and complex values only.
    """

    def __init__(self, call: Call, role: str) -> None:
        super().__init__(call, role)
        values = self.inputs + self.outputs
        self.count, self.saved_at = len(self.inputs), len(values)
        inputs, outputs = range(self.count), range(self.count, self.saved_at)
        owed, seeded = (inputs, outputs) if role == "grad" else (outputs, inputs)
        #: Positions among the operands: of what gets a result, and of what has a seed.
        self.owed = [i for i in owed if arrays.is_differentiable(values[i].dtype)]
        self.has_seed = [arrays.is_differentiable(values[i].dtype) for i in seeded]
        self.seeded = structure.partition(seeded, self.has_seed)[0]
        tensors_saved = sum(isinstance(leaf, Spec) for leaf in structure.flatten(call.saved))
        self.seeds_at = self.saved_at + call.definition.saves_object + tensors_saved
        self.is_derived = isinstance(getattr(self.function, "__self__", self.function), DerivedGradient)
        self.first_owed = owed.start
        self.dtypes = [values[i].dtype for i in self.owed]
        self.keywords = call.all_keywords()
        self.fields = {"name": self.name, "instance": next(iter(call.bound), None), "forward": self.forward}
        self.fields["needs_gradient"] = call.needs_gradient()
        self.saves_object = call.definition.saves_object
        self.build_outputs = structure.builder(call.output_tuple(call.outputs))
        self.build_seeds, self.template = structure.builder(call.seeds(role)), call.owed(role)
        self.owes_one = len(self.template) == 1 and structure.is_leaf(self.template[0])

    def for_rows(self) -> Derivative:
        """This derivative for calls that differ only in their seeds."""
        twin = copy.copy(self)
        twin.function = self.function.for_rows()
        return twin

    def run(self, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        values = operands[: self.saved_at]
        if lead:
            values[: self.count] = self.aligned(values[: self.count], lead)
        kept, seeds = operands[self.saved_at : self.seeds_at], operands[self.seeds_at :]
        for place, i in enumerate(self.seeded):
            if seeds[place].shape != values[i].shape:
                seeds[place] = self.fitted(seeds[place], operands[i].shape).reshape(values[i].shape)
        if self.compute_dtype is not None:
            # A derived gradient has to know how coarsely the outputs were rounded.
            end = self.count if self.is_derived else self.saved_at
            values[:end], seeds = self.widened(values[:end]), self.widened(seeds)
            kept = kept if self.saves_object else self.widened(kept)
        if len(seeds) != len(self.has_seed):
            seeds = structure.combine(self.has_seed, seeds)
        inputs, outputs = self.build_inputs(values[: self.count]), self.build_outputs(values[self.count :])
        if self.saves_object:
            with kept[0].flat[0].opened(self.name) as value:
                found = self.apply(inputs, outputs, value, seeds)
        else:
            value = None if self.call.saved is None else self.call.fill_saved(kept)
            found = self.apply(inputs, outputs, value, seeds)
        return self.check(found, operands, values[: self.count], lead)

    def usual(self) -> Usual | None:
        if not self.is_usual() or self.role != "grad":
            return None
        function, fields, count = self.function, {**self.fields, "saved": None}, self.count

        def call(*operands: Any) -> Any:
            op = Op.__new__(Op)
            op.__dict__.update(fields, inputs=operands[:count], outputs=operands[count:-1], kwargs={})
            return function(op, operands[-1])

        def finish(returned: list[Any], operands: list[Any]) -> list[Any]:
            return self.check(self.leaves(returned.pop()), operands, operands[:count], ())

        shapes = [spec.shape for spec in self.inputs + self.outputs * 2]
        return Usual(shapes, (shapes[0] if count == 1 else None, self.dtypes[0]), call, finish)

    def check(self, found: list[Any], operands: list[Any], inputs: list[Any], lead: tuple[int, ...]) -> Any:
        """Make the derivatives private, in place, in the dtypes and shapes of what they belong to."""
        for place, index in enumerate(self.owed):
            like, leaf = operands[index], index - self.first_owed
            if found[place] is None:
                found[place] = np.zeros(like.shape, like.dtype)
                continue
            found[place] = self.private(found, place, leaf, like.dtype)
            if found[place].shape != like.shape:
                found[place] = self.summed(found[place], leaf, like, inputs, lead)
        return found

    def apply(self, inputs: Any, outputs: Any, value: Any, seeds: list[Any]) -> list[Any]:
        op = Op.__new__(Op)  # A frozen dataclass takes four times as long to fill in its own way.
        vars(op).update(self.fields, inputs=inputs, outputs=outputs, saved=value, kwargs=fresh(self.keywords))
        return self.leaves(self.function(op, *self.build_seeds(seeds)))

    def leaves(self, result: Any) -> list[Any]:
        if type(result) is np.ndarray and self.owes_one:
            return [result]
        found = results.derivatives(result, self.template, self.name, self.role)
        results.refuse_tensors(found, self.name, self.role)
        return found

    def shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        return [operands[index] for index in self.owed]

    def fitted(self, seed: Any, shape: tuple[int, ...]) -> Any:
        try:  # Tapes hand on whatever they were given as output_gradients.
            return np.broadcast_to(seed, shape)
        except ValueError:
            raise self.call.seed_error(self.role, seed.shape, shape) from None

    def summed(self, array: Any, leaf: int, like: Any, inputs: list[Any], lead: tuple[int, ...]) -> Any:
        """A gradient that has the output's size along broadcast axes, as that of its input."""
        depth, axes = len(lead), None
        if self.role == "grad" and array.shape[:depth] == lead:
            stretched = dims.spread([x.shape[depth:] for x in inputs], self.call.core_ranks())[leaf]
            axes = dims.summed_axes(array.shape[depth:], like.shape[depth:], stretched)
        if axes is None:
            raise self.shape_error(leaf, array.shape, lead, like.shape[depth:])
        return batches.total(array, tuple(depth + axis for axis in axes)).reshape(like.shape)
