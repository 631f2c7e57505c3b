"""Follow the Keras layers that run or are built in a scope, in every Keras package that is imported."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
import weakref
from typing import Any, Callable, Collection, Iterator

import tensorflow as tf

from tfgrad2._base.frames import LIBRARIES
from tfgrad2._tf import patcher
from tfgrad2.overrides._tf import link, op_tables, origin, patches
from tfgrad2.overrides._tf.patches import HookedCall
from tfgrad2.overrides._tf.state import BUILDING, LAYER, LayerId, Notes, Override, Path, Rules

_KERAS_3 = "keras.src.layers.layer"
_unseen = [_KERAS_3, *(f"{package}.engine.base_layer" for package in patches.KERAS_2)]
_bases: list[type] = []


def hook_imported() -> None:
    """Hook the base class of layers in each Keras that has been imported since the last call."""
    for name in [name for name in _unseen if hasattr(sys.modules.get(name), "Layer")]:
        with patcher.lock:
            bases = [sys.modules[name].Layer]
            if name == _KERAS_3:  # There, `x * y` and `keras.ops` on symbolic tensors make no layer.
                operation = next(base for base in bases[0].__mro__[::-1] if "symbolic_call" in vars(base))
                patches.add(operation, "symbolic_call", _call_operation)
            else:
                with contextlib.suppress(ImportError):  # From 2.2, the base without eager execution.
                    bases.append(importlib.import_module(f"{name}_v1").Layer)
            for base in bases:
                patches.add(base, "__call__", _call_layer)
                # Up to 2.1 a model skips `Layer.__init__`.
                for method in {"__init__", "_init_set_name"}.intersection(vars(base)):
                    patches.add(base, method, _create_layer)
            _bases.extend(bases)
            _unseen[:] = [other for other in _unseen if other != name]


def is_layer(value: object) -> bool:
    return isinstance(value, tuple(_bases))


def is_keras_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in LIBRARIES and "keras" in cls.__module__


def is_layer_class(value: object) -> bool:
    return isinstance(value, type) and any(b.__name__ == "Layer" and is_keras_class(b) for b in value.__mro__)


def base_names(value: object) -> set[str]:
    """The names of the Keras classes that `value` is an instance of, whichever Keras that is."""
    return {base.__name__ for base in type(value).__mro__ if is_keras_class(base)}


def _on_stack(methods: Collection[str]) -> Iterator[Any]:
    """The layers with one of these methods running, innermost first."""
    frame: Any = sys._getframe(1)
    previous = None
    while frame is not None:
        if frame.f_code.co_name in methods and frame.f_code.co_varnames[:1] == ("self",):
            layer = frame.f_locals.get("self")
            if layer is not previous and is_layer(layer):
                previous = layer
                yield layer
        frame = frame.f_back


def _identify(layer: Any) -> LayerId:
    """TF1's RNN cells often skip `super().__init__()`, and so have no name."""
    return LayerId(getattr(layer, "name", ""), id(layer), type(layer))


def running() -> Path:
    """The layers that were called before the first scope opened, when no hook could see it."""
    return tuple(_identify(layer) for layer in _on_stack(["__call__"]))[::-1]


def _is_symbolic(value: Any) -> bool:
    """Whether a value is a tensor of a functional model, on which a call only records a step."""
    if type(value).__name__.endswith("KerasTensor"):
        return True
    return (
        hasattr(value, "_keras_history")
        and getattr(getattr(value, "graph", None), "name", "") == "keras_graph"
    )


def _constructions(rules: Rules) -> list[Construction]:
    return [table.construction for table in rules.tables if table.construction is not None]


def _call_layer(rules: Rules, call: HookedCall) -> Any:
    layer = call.args[0]
    inner = rules.entering(_identify(layer))
    arguments = tf.nest.flatten((call.args[1:], call.kwargs))
    if any(hasattr(argument, "_keras_history") for argument in arguments):  # In a TF1 graph, real ones too.
        for construction in _constructions(rules):
            construction.add_call(layer, rules.path)
    if any(map(_is_symbolic, arguments)):
        rules.note(BUILDING)
        return call.proceed_under(inner.noting_in(Notes()))
    is_building = origin.is_building_a_model()
    inner.note(BUILDING if is_building else LAYER)
    rule = None if is_building else _rule_for(layer, inner)
    if rule is None:
        return call.proceed_under(inner)
    op = link.WholeOp(type(layer).__name__, inner.path[-1].name, layer)
    return link.around_layer(rule.in_layer(inner.layer), op, call, lambda call: call.proceed_under(inner))


def _rule_for(layer: Any, rules: Rules) -> Override | None:
    """The rule for the nearest of the layer's classes. Every key that fits the layer has matched."""
    keys = [
        key
        for table in rules.tables
        for key in table.layer_keys
        if isinstance(layer, key.kind) and table.covers(rules.path)
    ]
    for key in keys:
        rules.note(key, True)
    in_force = {key.kind: rules.gradients[key] for key in keys if key in rules.gradients}
    return next((in_force[kind] for kind in type(layer).__mro__ if kind in in_force), None) if keys else None


def _create_layer(rules: Rules, call: HookedCall) -> None:
    is_new = "_name" not in vars(call.args[0])  # An old Sequential starts again at each `add`.
    call.proceed()
    for construction in _constructions(rules) if is_new else ():
        construction.add_layer(call.args[0])
    if "Model" in base_names(call.args[0]) and not rules.path:
        rules.note(BUILDING)


def _call_operation(rules: Rules, call: HookedCall) -> Any:
    operation = call.args[0]
    if not is_layer(operation):
        rules.note(BUILDING)
        for construction in _constructions(rules):
            construction.add_layer(operation)
            construction.add_call(operation, rules.path)
    return call.proceed()


def note_loose_op(rules: Rules, op: Any) -> None:
    """Up to 2.3, an op on symbolic tensors becomes a layer only once it feeds a layer or a model."""
    for construction in _constructions(rules):
        if rules.path == construction.path and getattr(op.graph, "name", None) == "keras_graph":
            construction.loose_ops.append(op)


class Construction:
    """The layers that are created in a scope, and those that are called on symbolic tensors in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.loose_ops: list[Any] = []
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _is_work_of_older_layer(self, layer: Any) -> bool:
        """Whether a layer from before the scope is building its own parts, which must stay as it is."""
        around = {id(layer), *(outer.address for outer in self.path)}
        busy = map(id, _on_stack(["__call__", "build", "add"]))
        return any(address not in self._new and address not in around for address in busy)

    def add_layer(self, layer: Any) -> None:
        if not self._is_work_of_older_layer(layer):
            self._new[id(layer)] = layer

    def add_call(self, layer: Any, path: Path) -> None:
        if path == self.path and (id(layer) in self._new or not self._is_work_of_older_layer(layer)):
            self._called[id(layer)] = layer

    def outcome(self) -> tuple[list[tuple[Any, list[Any] | None]], list[str]]:
        """What keeps the scope's rules, and the names of the layers and ops that lose them.

        Each keeper comes with the older layers to which it confines the rules, or None for all of its ops.
        """
        new, called = dict(self._new), dict(self._called)
        keepers: dict[int, list[Any] | None] = {address: None for address in called if address in new}
        lost = {address: layer for address, layer in called.items() if address not in new}
        for address, model in new.items():
            bases = base_names(model)
            if "Model" not in bases:
                continue
            for part in model.layers:
                if id(part) in new and "Model" not in base_names(part):
                    keepers[id(part)] = None
            keepers[address] = None
            if _is_made_of_layers(model):
                # Its older layers get the rules if their step was added in the scope.
                older = [part for part in model.layers if id(part) not in new]
                keepers[address] = older if "Sequential" in bases else [p for p in older if id(p) in called]
                for part in older:
                    lost.pop(id(part), None)
        names = [_identify(layer).name for layer in lost.values()]
        names += [op.name for op in self.loose_ops if id(_layer_of(op)) not in keepers]
        found = [
            (new[at], within) for at, within in keepers.items() if "InputLayer" not in base_names(new[at])
        ]
        return found, names if op_tables.eager_is_enabled() else []


def _is_made_of_layers(model: Any) -> bool:
    """Whether a model runs nothing but its layers, unlike a subclass with a `call` of its own."""
    owner = next(base for base in type(model).__mro__ if "call" in vars(base))
    return owner.__name__ in ("Sequential", "Functional", "Network") and is_keras_class(owner)


def _layer_of(op: Any) -> Any:
    return getattr(op.outputs[0], "_keras_history", [None])[0]


def decorate_call(layer: Any, decorator: Callable[[Any], Any]) -> None:
    """Decorate `call` for one instance. It stays a method where it can, so that a deep copy gets its own."""
    call = layer.call
    is_method = isinstance(call, types.MethodType) and call.__self__ is layer
    vars(layer)["call"] = types.MethodType(decorator(call.__func__), layer) if is_method else decorator(call)


def model_class(layer: Any) -> Any:
    """The `Model` class of the Keras that a layer belongs to."""
    module = next(base for base in type(layer).__mro__[::-1] if base.__name__ == "Layer").__module__
    is_separate = module == _KERAS_3 or module.startswith("tf_keras")
    return (sys.modules[module.partition(".")[0]] if is_separate else tf.keras).Model


def pass_through(model: Any) -> None:
    """Make a model take its inputs without casting them, and leave the masks of its outputs as they are."""
    vars(model).update(_autocast=False, _compute_output_and_mask_jointly=True)
    if "_convert_input_args" in vars(model):  # Keras 3.
        vars(model).update(autocast=False, _allow_non_tensor_positional_args=True)


def with_input_dtypes(model: Any, like: Any) -> Any:
    """Up to 2.1, `fit` and `predict` cast every float for a subclass to `floatx`, so declare other inputs."""
    inputs = getattr(like, "inputs", None) or []
    if hasattr(model, "train_step") or all(
        x.dtype == tf.keras.backend.floatx() or x.dtype.is_integer for x in inputs
    ):
        return model
    fresh = tf.nest.map_structure(lambda x: tf.keras.Input(batch_shape=x.shape, dtype=x.dtype), like.input)
    return tf.keras.Model(fresh, model(fresh), name=model.name)
