"""A kernel as a SavedModel holds it: a token made of the `export_name`, and a description of the call."""

from __future__ import annotations

import functools
import json
import uuid
import weakref
from typing import Any

from tfgrad2._op.batches import Map
from tfgrad2._op.definition import Definition, definition_of
from tfgrad2._op.export import codec, names
from tfgrad2._op.kernel import Kernel
from tfgrad2._op.plan import Plan
from tfgrad2._tf import callbacks, graph_state
from tfgrad2.errors import ContractError

#: The kernels of this process's own graphs, by description. They do not depend on who holds the name now.
_traced: weakref.WeakValueDictionary[bytes, Kernel] = weakref.WeakValueDictionary()
_servers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_held: weakref.WeakKeyDictionary[Definition, Any] = weakref.WeakKeyDictionary()


def token(export_name: str) -> str:
    """Also the message that TensorFlow shows in a process that has not defined the op."""
    return f"tfgrad2 op with export_name={json.dumps(export_name, ensure_ascii=False)}"


def serve(op: Any, definition: Definition, export_name: str) -> None:
    """Answer the token of a name for as long as an op or a graph uses a definition of it."""
    names.register(op, export_name, definition.identity)
    if callbacks.TOKENS.api is None:
        return
    server = _held[definition] = _servers.setdefault(export_name, functools.partial(_run, export_name))
    callbacks.register(token(export_name), server)


def obstacle(plan: Plan) -> str | None:
    """Why the callbacks of a call cannot be described, or None."""
    if plan.definition.export_name is None:
        return (
            "it runs Python code, which a SavedModel cannot hold. Give it an export_name=, and define it "
            "under that name in the process that loads the model"
        )
    if callbacks.TOKENS.api is None:
        return str(callbacks.TOKENS.error("storing Python code by name")).rstrip(".")
    if plan.bound:
        return (
            "it is a method, and its `self` cannot be stored. Use a function, with keywords for its settings"
        )
    parts = {f"the keyword {key!r}": value for key, value in plan.keywords.items()}
    parts.update({"its inputs": plan.inputs, "its outputs": plan.outputs, "what it saves": plan.saved})
    for part, value in parts.items():
        try:
            codec.encode(value)
        except TypeError as error:
            return f"in {part}, {error}. Use numbers, strings, arrays, and plain tuples, lists and dicts"
    return None


def check_saveable(plan: Plan) -> None:
    """Make saving the current function fail, with the reason, if it could not be loaded with this call."""
    reason, export_name = obstacle(plan), plan.definition.export_name
    if reason is None and export_name is not None and graph_state.traced_for_saving() is not False:
        try:
            names.check_newest(export_name, plan.definition.identity)
        except ContractError as error:
            reason = str(error).rstrip(".")
    if reason is not None:
        message = f"The tfgrad2 op {plan.name!r} cannot be saved: {reason}."
        if graph_state.in_stored_gradient():  # Saving is under way, and does not look at a gradient's mark.
            raise ContractError(message)
        graph_state.refuse_saving(message)


def describe(kernel: Kernel) -> bytes:
    plan = kernel.plan
    fields = {
        "format": codec.FORMAT,
        "role": kernel.role,
        "maps": kernel.maps,
        "keywords": codec.encode(plan.keywords),
        "inputs": codec.encode(plan.inputs),
        "outputs": codec.encode(plan.outputs),
        "saved": codec.encode(plan.saved),
        "saves": plan.definition.saves,
    }
    if plan.skipped:
        fields["skipped"] = plan.skipped
    if graph_state.traced_for_saving():
        return json.dumps(fields).encode()
    description = json.dumps({**fields, "trace": uuid.uuid4().hex}).encode()
    _traced[description] = kernel
    return description


def _run(export_name: str, *operands: Any) -> list[Any]:
    description = operands[-1] if isinstance(operands[-1], bytes) else operands[-1].item()
    kernel = _traced.get(description) or _restore(export_name, description)
    return kernel.with_handles(*operands[:-1])


def _restore(export_name: str, description: bytes) -> Kernel:
    what, definition = f"The op with export_name={export_name!r}", definition_of(names.find(export_name))
    if definition is None:
        raise ContractError(f"{what} was stored as a with_gradient op, but is now a straight_through.")
    fields = _parse(description)
    codec.check_format(fields.get("format"), what)
    if fields["role"] not in definition.roles or fields["saves"] != definition.saves:
        raise ContractError(f"{what} was stored with another jvp= or saves= than it is now defined with.")
    plan = Plan(definition, (), fields["keywords"], fields["inputs"])
    plan.set_outputs(fields["outputs"], fields["saved"])
    plan = plan.skipping(tuple(fields["skipped"])) if "skipped" in fields else plan
    return Kernel(plan, fields["role"], tuple(Map(tuple(a), tuple(b)) for a, b in fields["maps"]))


@functools.lru_cache(maxsize=256)
def _parse(description: bytes) -> dict[str, Any]:
    fields = json.loads(description)
    return {k: codec.decode(v) for k, v in fields.items()} if fields.get("format") == codec.FORMAT else fields
