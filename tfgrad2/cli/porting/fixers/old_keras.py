"""TG016, with `--tf1`: what the package `keras` took up to 2.3, and TensorFlow's Keras 2 does not."""

from __future__ import annotations

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name

# What to do in place of assigning each attribute of a layer.
_READ_ONLY = {
    "trainable_weights": "Delete the line, and make any weights with `self.add_weight`.",
    "non_trainable_weights": "Delete the line, and make any weights with `self.add_weight(trainable=False)`.",
    "name": "Pass `name=` to `super().__init__`.",
    "dtype": "Pass `dtype=` to `super().__init__`.",
}
# The keywords of Keras 1, and what they are called now.
_LAYER_KEYWORDS = {
    "input": "inputs",
    "output": "outputs",
    "output_dim": "units",
    "nb_filter": "filters",
    "nb_row": "kernel_size",
    "filter_length": "kernel_size",
    "pool_length": "pool_size",
    "border_mode": "padding",
    "stride": "strides",
    "subsample": "strides",
    "subsample_length": "strides",
    "dim_ordering": "data_format",
    "bias": "use_bias",
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "inner_activation": "recurrent_activation",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "p": "rate",
}
_FIT_KEYWORDS = {
    "nb_epoch": "epochs",
    "samples_per_epoch": "steps_per_epoch",
    "nb_val_samples": "validation_steps",
    "nb_worker": "workers",
}
_CONVOLUTIONS = ("Conv2D", "Convolution2D")
_KERNEL_SIZE = (
    "The package `keras` read these two numbers as the kernel's rows and columns. On TF2 the second "
    "silently becomes the stride. Put them in parentheses, as one `kernel_size`."
)


def run(port: Port) -> None:
    tree = port.tree
    for target in (assignment.target for assignment in tree.find(cst.AssignTarget)):
        if isinstance(target, cst.Attribute) and target.attr.value in _READ_ONLY:
            owner = next((a for a in tree.ancestors(target) if isinstance(a, cst.ClassDef)), None)
            if tree.text(target.value) == "self" and owner and _is_layer_class(tree, owner):
                text = f"On TF2 a layer's `{target.attr.value}` cannot be assigned."
                port.report(target, "TG016", Status.MANUAL, f"{text} {_READ_ONLY[target.attr.value]}")
    uses_keras = any(_is_keras(name) for s in names.import_statements(tree) for _, name in names.imports(s))
    for call in tree.find(cst.Call):
        if _is_keras_class(tree, call.func):
            _report_keywords(port, call, _LAYER_KEYWORDS)
            if last_name(call) in _CONVOLUTIONS and _has_rows_and_columns(tree, call):
                port.report(call, "TG016", Status.MANUAL, _KERNEL_SIZE)
        elif uses_keras and last_name(call) in ("fit", "fit_generator"):
            _report_keywords(port, call, _FIT_KEYWORDS)


def _has_rows_and_columns(tree: SourceTree, call: cst.Call) -> bool:
    """Whether two integers follow the number of filters, as in `Conv2D(32, 3, 3)`."""
    sizes = [arg.value for arg in call.args[1:] if not (arg.keyword or arg.star)]
    return len(sizes) == 2 and all(isinstance(s, cst.Integer) for size in sizes for s in tree.sources(size))


def _report_keywords(port: Port, call: cst.Call, renamed: dict[str, str]) -> None:
    old = [arg.keyword.value for arg in call.args if arg.keyword and arg.keyword.value in renamed]
    if last_name(call) == "Embedding":  # It still has an `output_dim`.
        old = [keyword for keyword in old if keyword != "output_dim"]
    if old:
        changes = ", ".join(f"`{renamed[keyword]}=` for `{keyword}=`" for keyword in old)
        port.report(
            call, "TG016", Status.MANUAL, f"On TF2 the keywords of Keras 1 are gone. Write {changes}."
        )


def _is_keras(name: str) -> bool:
    return name.partition(".")[0] == "keras"


def _is_keras_class(tree: SourceTree, node: cst.BaseExpression) -> bool:
    """Whether `node` is a layer's or a model's class from the package `keras`."""
    if not last_name(node)[:1].isupper() or isinstance(node, cst.Call):
        return False
    homes = ("keras.layers.", "keras.models.", "keras.engine.", "keras.Model", "keras.Sequential")
    return any(name.startswith(homes) for name in names.resolve(tree, node))


def _is_layer_class(tree: SourceTree, definition: cst.ClassDef) -> bool:
    """Whether the class derives from one of the package `keras`, directly or within this module."""
    for base in (arg.value for arg in definition.bases):
        bindings = tree.bindings(base.value, base) if isinstance(base, cst.Name) else []
        earlier = [b for b in bindings if isinstance(b, cst.ClassDef) and tree.precedes(b, definition)]
        if _is_keras_class(tree, base) or any(_is_layer_class(tree, parent) for parent in earlier):
            return True
    return False
