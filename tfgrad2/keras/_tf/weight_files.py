"""Give a model that wraps another the weight files of that other, so that each loads what the other saved.

Keras files weights by their place in a model, and a wrapper would put them all one level deeper. Earlier
releases wrote such nested files, which still load into a wrapper.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Iterator

import tensorflow as tf

_HDF5_SUFFIXES = (".h5", ".hdf5", ".keras")
_HDF5_SIGNATURE = b"\x89HDF"
_HDF5_FORMATS = ("h5", "hdf5", "keras")


def sharing(base: Any) -> Any:
    """A subclass of the model class `base`, whose weight files are those of its attribute `wrapped`."""
    is_keras_3 = hasattr(base, "stateless_call")

    class SharesWeightFiles(base):
        def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
            save_format = str(kwargs.get("save_format", args[1] if len(args) > 1 else "")).lower()
            is_hdf5 = (
                is_keras_3 or os.fspath(filepath).endswith(_HDF5_SUFFIXES) or save_format in _HDF5_FORMATS
            )
            if not (is_hdf5 and _wraps_a_model(self)):
                return super().save_weights(filepath, *args, **kwargs)
            with _lending_the_optimizer(self) as model:
                return model.save_weights(filepath, *args, **kwargs)

        def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
            path = os.fspath(filepath)
            is_checkpoint = not is_keras_3 and (tf.io.gfile.isdir(path) or not tf.io.gfile.exists(path))
            by_name = kwargs.get("by_name", False)
            if is_checkpoint or not _wraps_a_model(self) or _is_nested(path, self.wrapped, by_name):
                return super().load_weights(filepath, *args, **kwargs)
            with _lending_the_optimizer(self) as model:
                return model.load_weights(filepath, *args, **kwargs)

        # A TensorFlow checkpoint is a graph of objects. There the wrapper has the wrapped model's edges too.

        if hasattr(base, "_trackable_children"):  # From 2.8.

            def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
                own = super()._trackable_children(save_type, **kwargs)
                if save_type != "checkpoint" or not _wraps_a_model(self):
                    return own
                return _merged(own, self.wrapped._trackable_children(save_type, **kwargs))

            def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
                return self._trackable_children().get(name)

        else:

            @property
            def _checkpoint_dependencies(self) -> Any:
                own = super()._checkpoint_dependencies
                if not _wraps_a_model(self):
                    return own
                lists = own, self.wrapped._checkpoint_dependencies
                return list(_merged(*({edge.name: edge for edge in edges} for edges in lists)).values())

            def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
                return {edge.name: edge.ref for edge in self._checkpoint_dependencies}.get(name)

        @property
        def _deferred_dependencies(self) -> Any:
            """What a checkpoint holds for layers that the wrapped model has yet to make."""
            return (
                self.wrapped._deferred_dependencies
                if _wraps_a_model(self)
                else super()._deferred_dependencies
            )

    return SharesWeightFiles


def _wraps_a_model(wrapper: Any) -> bool:
    """False for a plain layer, which has no weight files, and while the wrapper is being made."""
    return hasattr(vars(wrapper).get("wrapped"), "save_weights")


def _merged(own: dict[str, Any], wrapped: dict[str, Any]) -> dict[str, Any]:
    return {**own, **{name: edge for name, edge in wrapped.items() if name not in ("wrapped", "optimizer")}}


@contextlib.contextmanager
def _lending_the_optimizer(wrapper: Any) -> Iterator[Any]:
    """The wrapped model, with the optimizer of a compiled wrapper, since weight files hold its state too."""
    attributes, optimizer = vars(wrapper.wrapped), getattr(wrapper, "optimizer", None)
    before = {"optimizer": attributes["optimizer"]} if "optimizer" in attributes else {}
    if optimizer is not None:
        attributes["optimizer"] = optimizer
    try:
        yield wrapper.wrapped
    finally:
        attributes.pop("optimizer", None)
        attributes.update(before)


def _is_nested(path: str, model: Any, by_name: bool) -> bool:
    """Whether a file has all of `model` as its only layer."""
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        return False
    with tf.io.gfile.GFile(path, "rb") as file:
        if path.endswith(".json"):  # The index of a file in shards.
            return _is_nested_by_class(json.load(file)["weight_map"], model)
        if file.read(len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE:
            return False
        import h5py  # Keras 2 has it as an optional dependency.

        with h5py.File(file, "r") as root:
            if "layer_names" in root.attrs:  # The older format, which is read by order or by name.
                names = [tf.compat.as_str(name) for name in root.attrs["layer_names"]]
                return names == [model.name] if by_name else len(names) == 1
            if "wrapped" in root:  # Keras 2 names the group after the attribute, Keras 3 after the class.
                return "wrapped" in root["wrapped"] or not hasattr(model, "wrapped")
            groups: list[str] = []
            root.visit(groups.append)
            return _is_nested_by_class(groups, model)


def _is_nested_by_class(groups: Any, model: Any) -> bool:
    """Likewise for a file of Keras 3, whose groups are `layers/CLASS/layers/CLASS` and so on.

    A model whose only layer is of its own class has such a group already, so the levels are counted.
    """
    kind, depth = type(model), 1
    while [type(layer) for layer in model.layers] == [kind]:
        model, depth = model.layers[0], depth + 1
    nested = f"layers/{kind.__name__}/".lower().replace("_", "") * depth
    paths = [f"{group.strip('/')}/".replace("_", "") for group in groups]
    top = {path.split("/")[1] for path in paths if path.startswith("layers/")} - {""}
    return len(top) == 1 and any(path.startswith(nested) for path in paths)
