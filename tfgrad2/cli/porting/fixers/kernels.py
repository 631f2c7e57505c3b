"""TG011: private kernels such as `gen_nn_ops._relu_grad`, whose underscore went in TF 1.7."""

from __future__ import annotations

import functools
import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting import names, stock_names
from tfgrad2.cli.porting.edits import by_keyword
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import last_name

_MODULE = re.compile(r"(?:(?:tensorflow|tfgrad2\.tf1)\.python\.ops\.)?gen_(?:nn|math|array|image)_ops")
# These clash with a builtin or a public function, and so still have their underscore.
_KEPT = (
    "Abs All Any BatchNormWithGlobalNormalization ClipByValue Complex FusedBatchNorm HistogramFixedWidth "
    "Max Min Pow Range Slice Sum"
)
_OP_TYPES = {op.lower(): op for op in stock_names.OP_TYPES - set(_KEPT.split())}
#: `tf.raw_ops` takes keywords only. These are the kernels' positional parameters in TF1.
PARAMETERS = {
    op: parameters.split()
    for ops, parameters in {
        "ReluGrad Relu6Grad SoftplusGrad SoftsignGrad": "gradients features",
        "LeakyReluGrad": "gradients features alpha",
        "EluGrad SeluGrad": "gradients outputs",
        "TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad": "y dy",
        "MaxPoolGrad MaxPool3DGrad": "orig_input orig_output grad ksize strides padding data_format",
        "AvgPoolGrad AvgPool3DGrad": "orig_input_shape grad ksize strides padding data_format",
        "LRNGrad": "input_grads input_image output_image depth_radius bias alpha beta",
        "BroadcastGradientArgs": "s0 s1",
    }.items()
    for op in ops.split()
}
_TEXT = "TensorFlow no longer has the private `{}`. Its public form is `tf.raw_ops.{}`."


def run(port: Port) -> None:
    tree = port.tree
    for node in tree.find(cst.Attribute):
        op = _op_type(node.attr.value)
        if op is None or not any(
            map(_MODULE.fullmatch, names.resolve(tree, node.value) or [last_name(node.value)])
        ):
            continue
        if port.report(node, "TG011", Status.FIXABLE, _TEXT.format(tree.text(node), op)):
            _rewrite(port, node, op)
    for statement in tree.find(cst.ImportFrom):
        if statement.module and _MODULE.fullmatch(tree.text(statement.module)):
            for alias in tree.find(cst.ImportAlias, statement):
                op = _op_type(alias.evaluated_name)
                if op and port.report(alias, "TG011", Status.FIXABLE, _TEXT.format(alias.evaluated_name, op)):
                    port.edits.change(alias, _import_todays_name)


def _op_type(name: str) -> str | None:
    """`ReluGrad`, for `_relu_grad`."""
    return _OP_TYPES.get(name.replace("_", "")) if re.match(r"_[a-z]", name) else None


def _rewrite(port: Port, kernel: cst.Attribute, op: str) -> None:
    """Call `tf.raw_ops` where each argument can be named. Elsewhere, use the kernel's name of today."""
    call, module = port.tree.call_of(kernel), names.tensorflow_at(port.tree, kernel)
    keywords = [*PARAMETERS[op], "name"] if op in PARAMETERS else []
    if (
        call
        and module
        and all(not a.star and (a.keyword or i < len(keywords)) for i, a in enumerate(call.args))
    ):
        port.edits.replace(kernel, cst.Attribute(cst.Attribute(module, cst.Name("raw_ops")), cst.Name(op)))
        port.edits.change(call, functools.partial(_name_arguments, keywords))
    else:
        port.edits.change(kernel.attr, lambda name: cst.Name(name.value[1:]))


def _name_arguments(keywords: list[str], call: Any) -> cst.Call:
    return call.with_changes(args=[*map(by_keyword, call.args, keywords), *call.args[len(keywords) :]])


def _import_todays_name(alias: Any) -> cst.ImportAlias:
    return alias.with_changes(
        name=cst.Name(alias.name.value[1:]), asname=alias.asname or cst.AsName(alias.name)
    )
