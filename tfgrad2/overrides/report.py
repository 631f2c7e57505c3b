"""Report, when a scope closes, each rule that could not run and each op that it missed."""

from __future__ import annotations

import difflib
import functools
import re
from dataclasses import dataclass
from typing import Collection, Iterator

from tfgrad2.errors import ContractError
from tfgrad2.overrides._tf import op_tables, state
from tfgrad2.overrides._tf.state import ACTIVATIONS, LayerKey, Note, Table, Within
from tfgrad2.overrides.rules import suggest

RECTIFIERS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu")

# One line of Python gives one or another of these, depending on its arguments and the release.
_FAMILIES = (
    {"Add", "BiasAdd"},
    {"Conv2D", "Conv", "DepthwiseConv2dNative"},
    {"Div", "RealDiv"},
    {"Erf", "Erfc"},
    {"Gather", "ResourceGather"},
    {"MatMul", "BatchMatMul"},
    {"PyFunc", "PyFuncStateless", "EagerPyFunc"},
    {"Relu", "Relu6"},
    {"Round", "Rint"},
)
_FAMILY = {stem: min(family) for family in _FAMILIES for stem in family}
_VERSION = re.compile(r"V\d+$")
_PLACEMENT = (
    "The scope has to enclose the forward pass: the call of a model, not its construction or the gradient."
)
_NO_LAYERS = (
    "a concrete function, a loaded SavedModel or a GraphDef ran, which has only ops, and no layers or "
    "activations. Call the Keras model or the tf.function, or give rules for op types"
)
_KEEP = "For a Keras model that keeps the rules, use tfgrad2.keras.with_overrides."


@functools.lru_cache(maxsize=4096)
def _family(op_type: str) -> str:
    stem = _VERSION.sub("", op_type)
    return _FAMILY.get(stem, stem)


@dataclass(frozen=True)
class Policy:
    """What a scope reports.

    Attributes:
        strict: Raise for a key whose rule can run nowhere, and for a rectifier that the scope was meant for.
        tolerant: In a TF1 graph, say nothing of what TF1 did in the same way.
        partial: The scope covers one layer of many, so a key need not match.
        rectifiers: The scope is meant for every rectifier.
        unknown: Keys that are no op types.
    """

    strict: bool = False
    tolerant: bool = False
    partial: bool = False
    rectifiers: bool = False
    unknown: tuple[str, ...] = ()


def report(table: Table, notes: Collection[Note], policy: Policy) -> None:
    """Warn of what a closed scope missed, or raise if it is strict."""
    ops = _Ops(table, notes)
    quiet = policy.tolerant and not op_tables.eager_is_enabled()
    unseen = any(note.subject == state.UNSEEN for note in notes)
    unmatched = [] if unseen else [key for key in table.gradients if key not in ops.matched]
    absent = [] if policy.partial or unseen else list(_absent_layers(table.within, notes))
    nothing = not unseen and not ops.matched and not (quiet or policy.partial)
    missed = dict(ops.look_alikes(unmatched))
    blocked = {} if quiet else dict(ops.obstacles(unmatched, policy.strict or nothing))
    # A key of None beside a rule for its look-alike only says that the op is to be left alone.
    families = {_family(key) for key, rule in table.gradients.items() if rule is not None}
    unmatched = [key for key in unmatched if table.gradients[key] is not None or _family(key) not in families]

    uncovered = list(ops.uncovered_rectifiers()) if policy.rectifiers else []
    if policy.rectifiers:  # The default, Relu and Relu6, asks for whichever of the two the model has.
        unmatched = [key for key in unmatched if _family(key) not in set(map(_family, ops.matched))]

    found = [*absent, *missed.values(), *blocked.values(), *uncovered]
    unexplained = [key for key in unmatched if key not in missed and key not in blocked]
    if unexplained and not absent and (policy.strict or (nothing and not found)):
        found.append(f"The rule for {', '.join(unexplained)} matched no op. {ops.why_not()}")
    if policy.strict and (unmatched or absent or uncovered or (policy.rectifiers and missed)):
        raise ContractError(" ".join(found))
    found += ops.misspelt(policy.unknown, nothing)
    found += ops.stored(quiet)
    for message in found:
        state.warn(message)


def _absent_layers(within: Within | None, notes: Collection[Note]) -> Iterator[str]:
    if within is None:
        return
    ran: set[state.LayerId] = set().union(*{note.path for note in notes if note.subject != state.BUILDING})
    names = {layer.name for layer in ran}
    addresses = {layer.address for layer in ran}
    stored = {layer.name for layer in ran if layer.address is None}
    for member in within.members:
        if isinstance(member, type):
            if not any(layer.kind and issubclass(layer.kind, member) for layer in ran):
                hint = _why_no_layer(member, notes) or ("" if ran else f" {_PLACEMENT}")
                yield f"The rules within={member.__name__} matched no op: no such layer ran.{hint}"
            continue
        name = getattr(member, "name", member)
        if not (name in names if isinstance(member, str) else id(member) in addresses or name in stored):
            hint = f" {_PLACEMENT}" if not ran else suggest(name, names)
            hint = " A different layer of that name did." if name in names else hint
            hint = hint or " If a wrapper such as TimeDistributed runs it, name the wrapper."
            yield f"The rules within={name!r} matched no op: that layer did not run in the scope.{hint}"


def _why_no_layer(kind: type, notes: Collection[Note]) -> str:
    if any(layer.kind and layer.kind.__name__ == kind.__name__ for note in notes for layer in note.path):
        return " A different class of that name did, perhaps from another Keras package."
    return f" Note that {_NO_LAYERS}." if any(note.subject == state.STORED for note in notes) else ""


class _Ops:
    """The notes from where a scope's rules applied."""

    def __init__(self, table: Table, notes: Collection[Note]) -> None:
        self._table, self._all_notes = table, notes
        if table.within is not None:
            covered = {path for path in {note.path for note in notes} if table.covers(path)}
            notes = [note for note in notes if note.path in covered]
        kinds = {note[1:] for note in notes}
        self._notes = [Note((), *kind) for kind in kinds]
        self.ran = {note.subject for note in self._notes}
        self.matched = {n.subject for n in self._notes if n.keyed and not n.obstacle} & set(table.gradients)
        self._keyless = sorted({n.subject for n in self._notes if not (n.keyed or n.discrete)})

    def look_alikes(self, unmatched: Collection[str]) -> Iterator[tuple[str, str]]:
        for key, rule in self._table.gradients.items():
            others = [other for other in self._keyless if _family(other) == _family(key)]
            if others and (rule is not None or key in unmatched):
                verdict = "matched no op" if key in unmatched else "missed some ops"
                hint = " For GELU, the key 'gelu' fits every release." if _family(key) == "Erf" else ""
                yield (
                    key,
                    (
                        f"The rule for {key} {verdict}, but the scope saw {' and '.join(others)}. Give "
                        f"{others[0]!r} a rule too, or None if it is to keep its gradient.{hint}"
                    ),
                )

    def obstacles(self, unmatched: Collection[str], must_match: bool) -> Iterator[tuple[str, str]]:
        """Arithmetic on shapes and indices is only worth a word to explain a key that had to match."""
        for key in filter(self._table.gradients.get, self._table.gradients):
            notes = [note for note in self._notes if note.subject == key and note.obstacle]
            causes = sorted({str(note.obstacle) for note in notes if not note.discrete})
            if must_match and key in unmatched and not causes:
                causes = [str(note.obstacle) for note in notes[:1]]
            if (
                key in unmatched
                and state.STORED in self.ran
                and (key in ACTIVATIONS or isinstance(key, LayerKey))
            ):
                yield key, f"The rule for {key} matched no op: {_NO_LAYERS}."
            elif causes:
                extent = "cannot run" if key in unmatched else "cannot run for some ops"
                yield key, f"The rule for {key} {extent}: {'. Also, '.join(causes)}."

    def why_not(self) -> str:
        if state.BUILDING in self.ran:
            return f"{_PLACEMENT} {_KEEP}"
        types = sorted(subject for subject in self.ran if not subject.startswith("<"))
        if not types and self.ran.isdisjoint([state.OWN_GRADIENT, state.LAYER]):
            return _PLACEMENT
        where = "in the scope" if self._table.within is None else "within those layers"
        listed = ", ".join(types[:12]) + ", ..." * (len(types) > 12)
        cause = f"The ops that ran {where} are {listed}." if types else f"No op ran {where}."
        if any(key in ACTIVATIONS for key in self._table.gradients):
            cause += " A key does not reach an activation that a model builds by hand."
        for key in self._table.layer_keys:
            cause += "" if key in self.matched else _why_no_layer(key.kind, self._all_notes)
        if state.OWN_GRADIENT in self.ran:
            cause += " Rules do not reach into with_gradient or tf.custom_gradient, which also ran."
        if state.BACKWARD in self.ran:
            cause += " Ops that ran before it opened, and those of a backward pass, do not count."
        return cause

    def misspelt(self, unknown: Collection[str], nothing_matched: bool) -> Iterator[str]:
        by_lower_case = {op_type.lower(): op_type for op_type in self._keyless} if unknown else {}
        for key in unknown:
            nearest = difflib.get_close_matches(key.lower(), by_lower_case, 1, 0.8)
            if nearest or nothing_matched:
                known = [by_lower_case[nearest[0]]] if nearest else op_tables.op_types()
                yield f"The rule for {key!r} matched no op: that is no op type.{suggest(key, known)}"

    def uncovered_rectifiers(self) -> Iterator[str]:
        families = set(map(_family, self._table.gradients))  # Those are reported as look-alikes.
        for op_type in self._keyless:
            if op_type in RECTIFIERS and _family(op_type) not in families:
                yield f"The scope saw {op_type}, a rectifier that it does not cover. Add {op_type!r} to ops=."
        for name in sorted(ACTIVATIONS.keys() & self._keyless):
            parts = sorted({n.obstacle for n in self._notes if n.subject == name and n.obstacle})
            extent = f"covers only in part, at the {parts[0]} inside it" if parts else "does not cover"
            alias = "" if name == "gelu" else f" ({name.replace('silu', 'swish')})"
            yield f"The scope saw {name}{alias}, an activation that it {extent}. Add {name!r} to ops=."
        for note in self._notes:
            if note.subject == state.RECTIFIER:
                yield f"The scope saw a rectifier that it does not cover: {note.obstacle}."

    def stored(self, quiet: bool) -> Iterator[str]:
        if state.STORED_GRADIENTS in self.ran and not quiet:
            yield "The imported GraphDef holds gradient ops, which stay as they are. Take the gradient anew."
        for note in self._notes:
            if note.subject == state.UNCLEAR_NAME and self._table.within is not None:
                yield (
                    f"In the stored function, {note.obstacle!r} was taken for a layer of its own and did not "
                    "get the rules. If it is a second call of a layer in within=, add that name."
                )
