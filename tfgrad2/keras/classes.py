"""`OpLayer`, and its class in each Keras package.

One process may hold two Keras packages, each with its own `Layer`. So the layers are written as templates
without a base class, and `of` combines them with the `Layer` of one package.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Mapping, Sequence, TypeVar

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import signature_of
from tfgrad2._tf import graph_state
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.tensors import node_name
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.keras import record, stored_functions
from tfgrad2.keras._tf import packages
from tfgrad2.keras.layer_call import LayerCall
from tfgrad2.keras.weights import add as add_weight
from tfgrad2.keras.weights import parse as parse_weights

if TYPE_CHECKING:
    from tensorflow.keras.layers import Layer as _Layer
else:
    _Layer = object

Class = TypeVar("Class", bound=type)

_HOW_TO_CHOOSE_KERAS = (
    "tfgrad2.keras follows tf.keras; to make that tf_keras, set TF_USE_LEGACY_KERAS=1 before importing"
)


class _ConstructorSignature:
    """A class's `__signature__`. Without it, `help` and Sphinx show that of Keras's `__new__`."""

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is not None:
            raise AttributeError("__signature__")
        return signature_of(functools.partial(owner.__init__, None))


class OpLayer(_Layer):
    """A Keras layer that calls an op.

    >>> scale = tfgrad2.with_gradient(
    ...     lambda x, w: x * w, lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0])
    ... )
    >>> layer = tfgrad2.keras.OpLayer(scale, weights={"w": [2.0, 3.0]})
    >>> layer(tf.ones((1, 2))).numpy().tolist()
    [[2.0, 3.0]]

    `layer(x)` passes one input, and `layer([x, y])` several.

    Args:
        op: A `with_gradient` op, or a `functools.partial` of one that gives it keywords. To be saved, it
            needs an `export_name=`.
        weights: For each name an initial value, or a pair `(shape, initializer)`. They become trainable
            weights in the layer's dtype, and are passed after the inputs, in this order.
        **kwargs: What any layer takes, such as `name` and `dtype`.

    Raises:
        ContractError: If `op` is not callable, or a weight has no usable name, value or initialiser.
        UnsupportedError: If Keras 3 has a backend other than TensorFlow.
    """

    __signature__ = _ConstructorSignature()
    _package: str

    def __init__(self, op: Any, weights: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if not callable(op) and not isinstance(op, LayerCall):
            raise ContractError(f"OpLayer takes an op, as in OpLayer(op)(x), but got {op!r}.")
        layer_call = op if isinstance(op, LayerCall) else LayerCall.of(op, (), {})
        self._initialize(record.Record(layer_call, parse_weights(weights)), kwargs)

    def _initialize(self, made_from: record.Record, options: dict[str, Any]) -> None:
        layer_call, api = made_from.plan, packages.api(self._package)
        if api.backend.backend() != "tensorflow":
            raise UnsupportedError(
                f"tfgrad2's layers need Keras's TensorFlow backend, but it is {api.backend.backend()!r}. "
                "Set KERAS_BACKEND=tensorflow."
            )
        settings = {**options, "name": options.get("name") or _unique_name(api, layer_call)}
        if layer_call.has_slots:  # A direct call takes its tensors as they are, as TensorFlow's own ops do.
            settings["autocast"] = False
        super().__init__(**settings)
        with tf.name_scope(node_name(self.name)):  # HDF5 needs the weights' names to be unique.
            owned = [add_weight(self, api, name, value) for name, value in made_from.weights.items()]
        for index, variable in enumerate(layer_call.variables):
            packages.track(self._package, self, variable, f"variable_{index}", layer_call.trains(variable))
        self._record = made_from
        # Keras does not wrap or track what a partial holds. Pickles of Keras 2 hold these attributes' names.
        self._run = functools.partial(_run, layer_call, owned)
        self._twin = functools.partial(_new, made_from=made_from, options=options)
        self.supports_jit = layer_call.compiles
        self.supports_masking = stored_functions.is_recipe(layer_call.function)
        self.built = True

    @unconverted
    def __call__(self, inputs: Any, *more: Any, **kwargs: Any) -> Any:
        for key in set(kwargs) - {"training", "mask"}:
            raise ContractError(
                f"{self.name}: a layer's call takes tensors, but got the keyword {key!r}. Give it to the op: "
                f"OpLayer(functools.partial(op, {key}=...))."
            )
        inputs = [inputs, *more] if more else inputs
        for symbolic in filter(packages.is_symbolic, structure.flatten(inputs)):
            self._move_to(packages.package_of(symbolic))
        for other in packages.imported():
            if other != self._package and self._record.weights and packages.in_call(other):
                raise UnsupportedError(
                    f"{self.name} is a layer of {self._package}, so the {other} layer that calls it would "
                    f"not train its weights. {_HOW_TO_CHOOSE_KERAS}."
                )
        self._in_use = True
        return super().__call__(inputs)

    def _move_to(self, package: str) -> None:
        """Become a layer of the Keras that makes the first call, which the constructor cannot know."""
        if package == self._package:
            return
        if hasattr(self, "_in_use") or type(self) not in of(self._package).values():
            raise UnsupportedError(
                f"{self.name} is a layer of {self._package}, but got a tensor of {package}. "
                f"{_HOW_TO_CHOOSE_KERAS}."
            )
        moved = self._twin(of(package)[type(self).__qualname__])
        object.__setattr__(self, "__class__", type(moved))
        object.__setattr__(self, "__dict__", vars(moved))

    @unconverted
    def call(self, inputs: Any) -> Any:
        positional = inputs if isinstance(inputs, (list, tuple)) else [inputs]
        return self._run(positional, getattr(self, "compute_dtype", None))

    def _trace(self, specs: Any) -> Any:
        """The outputs as `TensorSpec`s."""

        def call() -> Any:
            inputs = tf.nest.map_structure(lambda s: tf.compat.v1.placeholder(s.dtype, s.shape), specs)
            return structure.map_leaves(tf.TensorSpec.from_tensor, self.call(inputs))

        return graph_state.trace(call)[0]

    def compute_output_spec(self, inputs: Any) -> Any:
        """For Keras 3, which otherwise gives each output the layer's dtype."""
        api = packages.api(self._package)

        def symbolic(spec: Any) -> Any:
            if spec.shape.rank is None:
                raise ContractError(
                    f"{self.name}: Keras 3 needs the rank of each output, but it is unknown. Declare it with "
                    "shape=, with None for an unknown size."
                )
            return api.KerasTensor(tuple(spec.shape), spec.dtype.name)

        return structure.map_leaves(symbolic, self._trace(inputs))

    def compute_output_shape(self, input_shape: Any) -> Any:
        dtype = self._float_dtype()
        specs = structure.map_leaves(lambda shape: tf.TensorSpec(shape, dtype), input_shape, _is_shape)
        shapes = structure.map_leaves(lambda spec: spec.shape, self._trace(specs))
        return structure.map_leaves(tuple, shapes) if packages.is_keras_3(self._package) else shapes

    def _float_dtype(self) -> Any:
        """The dtype to compute in. Without a policy, Keras 2 has none before the first call."""
        return (
            getattr(self, "compute_dtype", None) or self.dtype or packages.api(self._package).backend.floatx()
        )

    def get_config(self) -> dict[str, Any]:
        if self._has_own_constructor():
            return super().get_config()
        stored = record.dumps(self._record, f"layer {self.name!r}", original=self._record)
        return {**super().get_config(), "tfgrad2": stored}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Any:
        if cls._has_own_constructor():
            return cls(**config)
        options = dict(config)
        name, stored = options.get("name", cls.__name__), options.pop("tfgrad2", None)
        made_from = record.loads(stored, f"layer {name!r}", lambda fields: record.decode(fields, name))
        return _new(cls, made_from, options)

    @classmethod
    def _has_own_constructor(cls) -> bool:
        """Whether this is a user's subclass with its own constructor, which is stored as any custom layer."""
        return not any(cls.__init__ is vars(known)["__init__"] for known in _templates)

    def __repr__(self) -> str:
        # Another Keras's Sequential refuses this layer and quotes its repr, the only place for advice.
        note = f", a layer of {self._package}. {_HOW_TO_CHOOSE_KERAS}" if len(packages.imported()) > 1 else ""
        return f"<{type(self).__qualname__} name={self.name}{note}>"


_templates: list[type] = [OpLayer]
_made: dict[str, dict[str, Any]] = {}


def template(cls: Class) -> Class:
    """Mark a subclass of `OpLayer` as another template for `of`."""
    _templates.append(cls)
    return cls


def of(package: str) -> dict[str, Any]:
    """The layers for one Keras package, by name, and registered with it."""
    made = _made.setdefault(package, {})
    for cls in _templates[len(made) :]:
        base = made.get("OpLayer", packages.api(package).layers.Layer)
        members = {"_package": package, "__module__": "tfgrad2.keras", "__doc__": cls.__doc__}
        made[cls.__name__] = type(base)(cls.__name__, (cls, base), members)
        packages.register(package, made[cls.__name__])
    return made


def _new(cls: Any, made_from: record.Record, options: dict[str, Any]) -> Any:
    layer = cls.__new__(cls)
    layer._initialize(made_from, options)
    return layer


def _unique_name(api: Any, layer_call: LayerCall) -> str:
    # Keras counts its own names apart, so the prefix keeps an op called "add" clear of an `Add` layer.
    name = f"op_{node_name(stored_functions.label(layer_call.function))}"
    count = api.backend.get_uid(name) - 1
    return f"{name}_{count}" if count else name


def _run(layer_call: LayerCall, weights: list[Any], inputs: Sequence[Any], dtype: Any) -> Any:
    # Keras casts weights for mixed precision too, but not while it works out shapes.
    values = [tf.convert_to_tensor(weight) for weight in weights]
    return layer_call.run(inputs, [tf.cast(v, dtype) if dtype and v.dtype.is_floating else v for v in values])


def _is_shape(value: Any) -> bool:
    is_sequence = isinstance(value, (tuple, list))
    return structure.is_leaf(value) or (is_sequence and all(d is None or isinstance(d, int) for d in value))
