"""A Keras model that keeps the rules of a scope."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.user_functions import signature_of
from tfgrad2._tf.autograph import unconverted
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.keras._tf import weight_files
from tfgrad2.overrides.hooks import layers
from tfgrad2.overrides.scope import KerasLayer, RuleMapping, Scope

_STEPS = ("train_step", "test_step", "predict_step", "compute_loss")


def with_overrides(model: KerasLayer, rules_or_scope: RuleMapping | Scope) -> Any:
    """Make a model that applies the rules whenever it is called, fitted or nested in another.

    It shares its weights with `model`, which is not changed, and each loads the other's weight files.
    Compile it before you fit it. Rules are not saved: save `model`, and wrap it again after loading.

    >>> model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.ReLU()])
    >>> guided = tfgrad2.keras.with_overrides(model, tfgrad2.guided_backprop())
    >>> tfgrad2.testing.run(guided, [[-1.0, 2.0, 3.0]], dy=[[1, -2, 3]], mode="eager")[1][0].tolist()
    [[0.0, 0.0, 3.0]]

    Args:
        model: A Keras model or layer.
        rules_or_scope: The rules, as `override_gradients` takes them, or any scope.

    Returns:
        A Keras model that has `model` as its one layer.

    Raises:
        ContractError: If `model` is not a Keras layer, or the rules are not valid.
    """
    if "Layer" not in layers.base_names(model):
        raise ContractError(
            f"with_overrides takes a Keras model first, but got {model!r}. For any other callable, use the "
            "scope as a decorator."
        )
    scope = rules_or_scope if isinstance(rules_or_scope, Scope) else Scope(rules_or_scope)
    base = layers.model_class(model)
    return layers.with_input_dtypes(_wrapper_class(base)(model, scope), model)


@functools.lru_cache(maxsize=None)
def _wrapper_class(base: Any) -> Any:
    """The class of `with_overrides`'s results, for the Keras whose model class is `base`."""

    shares_weight_files: Any = weight_files.sharing(base)

    class WithOverrides(shares_weight_files):
        def __init__(self, model: Any, scope: Scope) -> None:
            super().__init__(name=f"{model.name}_with_overrides")
            layers.pass_through(self)
            self.wrapped = model
            self.supports_masking = True
            parameters = getattr(signature_of(model.call), "parameters", ())
            # Not set as attributes, which Keras would wrap and track.
            self.__dict__.update(_scope=scope, _keywords={"training", "mask"}.intersection(parameters))
            if getattr(model, "output_names", None):  # For losses that are given by name.
                self.__dict__["output_names"] = list(model.output_names)
            self.built = model.built
            for name in _STEPS:
                step = _users_method(model, name)
                if step is not None:
                    self.__dict__[name] = _step_for_wrapper(self, step, scope)

        def build(self, input_shape: Any = None) -> None:
            self.built = True  # The wrapped model builds itself when it is called.

        @unconverted
        def call(self, inputs: Any, *args: Any, training: Any = None, mask: Any = None, **kwargs: Any) -> Any:
            given = {"training": training, "mask": mask}
            kwargs.update({name: given[name] for name in self._keywords if _is_given(given[name])})
            with self._scope:
                return self.wrapped(inputs, *args, **kwargs)

        def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
            return None  # The wrapped model has set the masks of its outputs.

        def get_layer(self, name: str | None = None, index: int | None = None) -> Any:
            return self.wrapped.get_layer(name, index)

        def get_config(self) -> Any:
            raise UnsupportedError(
                f"Rules are not saved, so neither is {self.name!r}. Save {self.wrapped.name!r}, which has "
                "the same weights, and call with_overrides on it after loading."
            )

    return WithOverrides


def _is_given(value: Any) -> bool:
    return any(leaf is not None for leaf in tf.nest.flatten(value))


def _users_method(model: Any, name: str) -> Callable[..., Any] | None:
    """A method that the user's subclass overrides."""
    owner = next((base for base in type(model).__mro__ if name in vars(base)), None)
    return None if owner is None or layers.is_keras_class(owner) else vars(owner)[name]


class _StepSelf:
    """The `self` that a subclass's step gets: the wrapper, plus the attributes of the wrapped model."""

    def __init__(self, wrapper: Any) -> None:
        vars(self)["_wrapper"] = wrapper

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper if hasattr(self._wrapper, name) else self._wrapper.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapper, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._wrapper.wrapped)  # For `super()`.


def _step_for_wrapper(wrapper: Any, step: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    """Bind a subclass's `train_step` or the like to the wrapper, in the scope: it may call layers itself."""
    return scope(step.__get__(_StepSelf(wrapper)))
