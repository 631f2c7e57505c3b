"""Override ops as they are added to a graph, one by one or by importing a `GraphDef`."""

from __future__ import annotations

from typing import Any

from tfgrad2._tf import graph_state
from tfgrad2.overrides._tf import layers, logits, matching, origin, stored, tags
from tfgrad2.overrides._tf.patches import HookedCall, PrivateModule, hook
from tfgrad2.overrides._tf.state import Rules, using

legacy_function = PrivateModule("framework.function", "_FuncGraph")


@hook("framework.ops:Graph._create_op_helper")
def _create_op(rules: Rules, call: HookedCall) -> None:
    call.proceed()
    graph, op = call.args[0], call.argument(1, "op")
    op_type = op.type
    if origin.is_inserted(op_type):
        return
    if op_type not in rules.gradients:
        matching.match(rules, op_type, op.inputs, op.outputs)
        if graph._is_function(op_type):
            stored.check_defun(graph._get_function(op_type).definition, rules)
        return
    stock = graph._gradient_override_map.get(op_type)
    if stock is not None and stock != rules.stock.get(op_type):
        return  # An inner map wins. This is also how tf.custom_gradient claims its IdentityN.
    if isinstance(graph, legacy_function._FuncGraph):
        raise stored.defun_error(graph.name, op_type)
    rule = matching.match(rules, op_type, op.inputs, op.outputs)
    tags.tag_op(op, rule, tags.portable_name(rule))
    if rule is not None:
        layers.note_loose_op(rules, op)
        if op_type in logits.OP_TYPES:
            logits.patch_losses()


@hook("framework.importer:_import_graph_def_internal")
def _import_graph_def(rules: Rules, call: HookedCall) -> Any:
    if call.caller.f_code.co_name == "import_graph_def_for_function":  # TensorFlow rebuilds a function.
        return call.proceed_under(None)
    with using(None):
        older = set(graph_state.current().get_operations())
        graph_def = stored.override_graph_def(call.argument(0, "graph_def"), rules)
        result = call.with_argument(0, "graph_def", graph_def).proceed()
    for op in graph_state.current().get_operations():
        if op not in older:
            tags.dispatch_here(op)
    return result
