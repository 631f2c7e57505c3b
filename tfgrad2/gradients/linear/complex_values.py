"""Complex numbers for operators that are code, which may be linear only over the reals.

Such a map, as `conj`, `real` and `irfft` are, has an adjoint under the inner product `real(vdot(x, y))`, and
that is its gradient. But the code of either direction may take or give real numbers only. Two products in
each direction show that, when the first complex tensor arrives.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, NamedTuple

import numpy as np

from tfgrad2.errors import ContractError

Array = Any

#: Two results of one operator count as equal within this many roundings.
_ROUNDINGS = 1000
#: How closely a dot product through the operator must match that through its adjoint.
_DOT_TOLERANCE = 1e-3


class _Response(NamedTuple):
    """What one direction gives for a real vector `v`, and for `1j * v`."""

    to_real: Array
    to_imaginary: Array
    #: Whether it raised for complex numbers, or NumPy warned of a cast. `to_imaginary` is then zero.
    rejects_complex: bool

    def is_negligible(self, difference: Array) -> bool:
        rounding = np.finfo(np.result_type(self.to_real, np.float32)).eps
        return bool(np.linalg.norm(difference) <= _ROUNDINGS * rounding * np.linalg.norm(self.to_real))

    def could_be_a_matrix(self) -> bool:
        """Whether it is linear over the complex numbers, or is real code that was not written for them."""
        # A filter that ends in ifft(...).real leaves rounding noise, where np.real leaves exact zeros.
        leaves_noise = self.to_imaginary.any() and self.is_negligible(self.to_imaginary)
        is_complex_linear = self.is_negligible(self.to_imaginary - 1j * self.to_real)
        return bool(self.rejects_complex or leaves_noise or is_complex_linear)


class ComplexBehaviour:
    """What an operator's code does with complex numbers. Each `adjoint` says which direction is meant.

    Args:
        name: The op's label.
        products: `products(rows, adjoint)` runs the code on each row.
        sizes: The length of a row, for the operator and for its adjoint.
        dtype: The dtype that the operator declares, or None.
    """

    def __init__(
        self, name: str, products: Callable[[Array, bool], Array], sizes: tuple[int, int], dtype: Any
    ) -> None:
        self._name, self._products, self._sizes = name, products, sizes
        self._declares_real = dtype is not None and dtype.kind != "c"
        is_single = dtype is not None and dtype.name in ("float32", "complex64")
        self._real = np.float32 if is_single else np.float64
        self._responses: dict[bool, _Response] = {}
        self._lacks_imaginary_part: dict[bool, bool] = {}

    def apply(self, rows: Array, adjoint: bool) -> Array:
        """The product with each complex row."""
        if self._is_real_matrix():  # It may write into a real array, which would drop the imaginary part.
            real, imaginary = np.split(self._products(np.concatenate([rows.real, rows.imag]), adjoint), 2)
            return real + 1j * imaginary
        if not self._response(adjoint).rejects_complex:
            return self._products(rows, adjoint)
        if not (rows.imag.any() or self._response(not adjoint).rejects_complex):
            return self._products(np.ascontiguousarray(rows.real), adjoint)
        try:
            return self._products(rows, adjoint)
        except TypeError as error:
            raise ContractError(
                f"{self._name}: the operator{_ADJOINT[adjoint]} takes real numbers only ({error}), but got "
                "complex ones. Apply it to the real and imaginary parts apart."
            ) from error

    def has_real_values(self, adjoint: bool) -> bool:
        """Whether every output is real, so that the imaginary part of a `dy` counts for nothing."""
        response = self._response(adjoint)
        is_real = not (response.to_real.imag.any() or response.to_imaginary.imag.any())
        return is_real and not self._is_real_matrix()

    def gradient_lacks_imaginary_part(self, adjoint: bool) -> bool:
        """Whether this direction uses the imaginary part of its input, while the other gives real values.

        That part of the gradient is then the other direction applied to `-1j * dy`, or else this raises.
        """
        if adjoint not in self._lacks_imaginary_part:
            response = self._response(adjoint)
            lacks = self.has_real_values(not adjoint) and not response.is_negligible(response.to_imaginary)
            if lacks:
                self._check_imaginary_part(adjoint)
            self._lacks_imaginary_part[adjoint] = lacks
        return self._lacks_imaginary_part[adjoint]

    def _check_imaginary_part(self, adjoint: bool) -> None:
        imaginary_unit = 0 if self.has_real_values(adjoint) else 1j
        dy = self._vector(not adjoint) + imaginary_unit * self._vector(not adjoint, seed=1)
        terms = (self._response(adjoint).to_imaginary.conj() * dy).real
        claimed = np.sum(self._vector(adjoint) * self.apply(-1j * dy, not adjoint).real)
        if not abs(terms.sum() - claimed) <= _DOT_TOLERANCE * np.linalg.norm(terms):
            raise ContractError(
                f"{self._name}: the operator{_ADJOINT[adjoint]} uses the imaginary part of its input, but "
                "the other direction returns real values, so that part has no gradient. Pass a real input, "
                "or an adjoint that keeps the imaginary part."
            )

    def _is_real_matrix(self) -> bool:
        return self._declares_real and all(self._response(d).could_be_a_matrix() for d in (False, True))

    def _vector(self, adjoint: bool, seed: int = 0) -> Array:
        return np.random.RandomState(seed).standard_normal((1, self._sizes[adjoint])).astype(self._real)

    def _response(self, adjoint: bool) -> _Response:
        if adjoint not in self._responses:
            self._responses[adjoint] = self._try(adjoint)
        return self._responses[adjoint]

    def _try(self, adjoint: bool) -> _Response:
        vector = self._vector(adjoint)
        with contextlib.suppress(Exception), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            to_real, to_imaginary = (self._products(unit * vector, adjoint) for unit in (1 + 0j, 1j))
            if not any(warning.category.__name__ == "ComplexWarning" for warning in caught):
                return _Response(to_real, to_imaginary, False)
        to_real = np.zeros((1, self._sizes[not adjoint]))
        with contextlib.suppress(Exception):  # A direction that is broken says so when it is used.
            to_real = self._products(vector, adjoint)
        return _Response(to_real, np.zeros_like(to_real), True)


_ADJOINT = {False: "", True: "'s adjoint"}
