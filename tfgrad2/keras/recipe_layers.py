"""The recipes as Keras layers."""

from __future__ import annotations

import functools
import numbers
from typing import Any, Callable

from tfgrad2.errors import ContractError
from tfgrad2.gradients import recipes
from tfgrad2.keras import classes
from tfgrad2.keras.classes import OpLayer


@classes.template
class GradientReversal(OpLayer):
    """A layer that passes its input on, and multiplies the gradient by `-scale`.

    >>> layer = tfgrad2.keras.GradientReversal(0.5)
    >>> tfgrad2.testing.run(layer, [[1.0]], mode="eager")[1][0].tolist()
    [[-0.5]]

    Args:
        scale: A number, or a variable that a schedule assigns to. The variable is saved but not trained.
            The attribute `scale` holds it; a loaded layer has a new variable there.
        **kwargs: What any layer takes, such as `name` and `dtype`.

    Raises:
        ContractError: If `scale` is neither numbers nor a variable.
    """

    def __init__(self, scale: Any = 1.0, **kwargs: Any) -> None:
        if not (isinstance(scale, (numbers.Number, list)) or hasattr(scale, "dtype")):
            raise ContractError(
                f"GradientReversal takes a number or a variable as its scale, but got {scale!r}."
            )
        super().__init__(functools.partial(recipes.reverse_gradient, scale=scale), **kwargs)

    @property
    def scale(self) -> Any:
        """The number or the variable; in a loaded model, the new variable to assign to."""
        return self._record.plan.keywords["scale"]


@classes.template
class StraightThrough(OpLayer):
    """A layer with exactly `fn`'s values and the gradient of the identity.

    >>> layer = tfgrad2.keras.StraightThrough(tf.round)
    >>> y, (dx,) = tfgrad2.testing.run(layer, [[0.4, 1.6]], mode="eager")
    >>> y.tolist(), dx.tolist()
    ([[0.0, 2.0]], [[1.0, 1.0]])

    Args:
        fn: TensorFlow code that returns floats in the shape of its input. To be saved it needs an
            `export_name`, unless it has one, or is a function that docs/reference/keras.md lists, such
            as `tf.sign`.
        clip: The gradient is zero where `abs(x) > clip`. Or a range `(low, high)`.
        export_name: The name under which files store `fn`, as for `straight_through`.
        **kwargs: What any layer takes, such as `name` and `dtype`.

    Raises:
        ContractError: If `fn` is not TensorFlow code, or `clip` is negative or an empty range.
    """

    def __init__(
        self, fn: Callable[..., Any], clip: Any = None, *, export_name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(recipes.straight_through(fn, clip, export_name=export_name), **kwargs)
