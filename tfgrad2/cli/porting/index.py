"""A module's nodes in source order, with their parents, positions and variable bindings.

LibCST's metadata providers answer the same questions, but for every node, which takes five times as long as
the rest of a check. Here one pass numbers the nodes, and the rest is worked out when a fixer asks.
"""

from __future__ import annotations

import bisect
import collections
import re
from typing import Any, Iterator, TypeVar, cast

import libcst as cst

Node = TypeVar("Node", bound=cst.CSTNode)
FUNCTIONS = (cst.FunctionDef, cst.Lambda)

# Sets of types, since `isinstance` is slow for LibCST's abstract classes.
_DEFINITIONS = {*FUNCTIONS, cst.ClassDef}
_COMPREHENSIONS = {cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp}
_ASSIGNMENTS = (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.NamedExpr, cst.For, cst.CompFor)
_BLANK = {cst.SimpleWhitespace, cst.Newline}
# Every part of the source that could be mistaken for a name or a string is one of these, or a keyword.
_WORDS = {cst.Name, cst.SimpleString, cst.FormattedStringText, cst.Comment}
_WORD_PAIR = re.compile(r"\w\w")


class _Numbering(cst.CSTVisitor):
    """Numbers the nodes in source order, so that each subtree is a range of numbers."""

    def __init__(self) -> None:
        self.nodes: list[cst.CSTNode] = []
        self.parents: list[int] = []
        self.stops: dict[int, int] = {}
        self._open = [0]

    def on_visit(self, node: cst.CSTNode) -> bool:
        if type(node) in _BLANK:
            return False
        self.parents.append(self._open[-1])
        self._open.append(len(self.nodes))
        self.nodes.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode) -> None:
        if type(original_node) not in _BLANK:
            self.stops[self._open.pop()] = len(self.nodes)

    # The inherited hooks look up a method by name for each field of each node, which doubles the time.

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass


class NodeIndex:
    """A parsed module, with the structure that LibCST's nodes do not hold themselves."""

    def __init__(self, code: str) -> None:
        self.module = cst.parse_module(code)
        numbering = _Numbering()
        self.module.visit(numbering)
        self._code = code
        self._nodes, self._parents, self._stops = numbering.nodes, numbering.parents, numbering.stops
        self._orders = {id(node): order for order, node in enumerate(self._nodes)}
        self._by_type: dict[type, list[int]] = collections.defaultdict(list)
        for order, node in enumerate(self._nodes):
            self._by_type[type(node)].append(order)
        self._offsets: dict[int, int] = {}
        self._words = self._scan_words()
        self._binders: dict[str, list[cst.CSTNode]] = collections.defaultdict(list)
        for name, binder in self._find_binders():
            self._binders[name].append(binder)
        self._tables: dict[str, dict[cst.CSTNode, list[cst.CSTNode]]] = {}

    # Structure.

    def find(self, kind: type[Node], within: cst.CSTNode | None = None) -> list[Node]:
        """The nodes of one class, in source order."""
        orders, start = self._by_type[kind], self.order(within or self.module)
        found = orders[bisect.bisect_left(orders, start) : bisect.bisect_left(orders, self._stops[start])]
        return cast("list[Node]", [self._nodes[order] for order in found])

    def order(self, node: cst.CSTNode) -> int:
        return self._orders[id(node)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._nodes[self._parents[self.order(node)]]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        order = self.order(node)
        while order:
            order = self._parents[order]
            yield self._nodes[order]

    def contains(self, outer: cst.CSTNode, node: cst.CSTNode) -> bool:
        start = self.order(outer)
        return start <= self.order(node) < self._stops[start]

    def precedes(self, first: cst.CSTNode, second: cst.CSTNode) -> bool:
        return self._stops[self.order(first)] <= self.order(second)

    # Positions.

    def position(self, node: cst.CSTNode) -> tuple[int, int]:
        """The line and column, from 1, of the first name or string in an expression."""
        order = self.order(node)
        while type(self._nodes[order]) not in _WORDS - {cst.Comment}:
            order += 1
        while order not in self._offsets:
            self._offsets.update([next(self._words)])
        offset = self._offsets[order]
        return self._code.count("\n", 0, offset) + 1, offset - self._code.rfind("\n", 0, offset)

    def _scan_words(self) -> Iterator[tuple[int, int]]:
        """The number of each name, string and comment, and its offset in the code."""
        code, end = self._code, 0
        for order, node in enumerate(self._nodes):
            if type(node) in _WORDS:
                word = cast(Any, node).value
                start = code.index(word, end)
                while isinstance(node, cst.Name) and _is_part_of_a_word(code, start, start + len(word)):
                    start = code.index(word, start + 1)
                end = start + len(word)
                yield order, start

    # Bindings.

    def bindings(self, name: str, at: cst.CSTNode) -> list[cst.CSTNode]:
        """What binds `name` as seen from `at`, in source order: imports, definitions, parameters, targets."""
        if name not in self._binders:
            return []
        table = self._table(name)
        return next((table[space] for space in self._namespaces(name, at) if space in table), [])

    def is_global(self, name: cst.Name) -> bool:
        """Whether `name` is a variable that the module binds at its top level, or through `global`."""
        found = self.bindings(name.value, name)
        return bool(found) and found is self._table(name.value).get(self.module)

    def _table(self, name: str) -> dict[cst.CSTNode, list[cst.CSTNode]]:
        """The bindings of a name, by the module, class, function or comprehension that holds the variable."""
        if name not in self._tables:
            binders = sorted(set(self._binders[name]), key=self.order)
            homes = [next(self._namespaces(name, binder)) for binder in binders]
            own = {home for home, binder in zip(homes, binders) if not self._is_nonlocal(name, binder)}
            table = self._tables[name] = {}
            for binder in binders:
                home = next((space for space in self._namespaces(name, binder) if space in own), self.module)
                table.setdefault(home, []).append(binder)
        return self._tables[name]

    def _namespaces(self, name: str, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Where Python looks for `name` at `node`, innermost first."""
        for depth, space in enumerate(self._enclosing(node)):
            if self._declares(space, cst.Global, name):
                break
            if not (depth and isinstance(space, cst.ClassDef)):
                yield space
        yield self.module

    def _enclosing(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The functions, classes and comprehensions whose variables `node` can see, innermost first."""
        parent = self.parent(node)
        parameter = parent if isinstance(parent, cst.Param) and parent.name is node else node
        if isinstance(parameter, cst.Param):
            node = cast(Any, self.parent(self.parent(parameter))).body
        space: Any
        for space in self.ancestors(node):
            if type(space) in _DEFINITIONS:
                if self.contains(space.body, node):
                    yield space
            elif type(space) in _COMPREHENSIONS and not self.contains(space.for_in.iter, node):
                yield space

    def _is_nonlocal(self, name: str, binder: cst.CSTNode) -> bool:
        return self._declares(next(self._enclosing(binder), self.module), cst.Nonlocal, name)

    def _declares(self, space: cst.CSTNode, kind: type[cst.Global | cst.Nonlocal], name: str) -> bool:
        statements: list[Any] = self.find(kind, space) if self._by_type[kind] else []
        return any(
            any(item.name.value == name for item in statement.names)
            and next(self._enclosing(statement), None) is space
            for statement in statements
        )

    def _find_binders(self) -> Iterator[tuple[str, cst.CSTNode]]:
        node: Any
        for node in (*self.find(cst.FunctionDef), *self.find(cst.ClassDef), *self.find(cst.Param)):
            yield node.name.value, node
        for node in self.find(cst.ImportAlias):
            yield node.evaluated_alias or node.evaluated_name.partition(".")[0], self.parent(node)
        targets: list[Any] = [cast(Any, node).target for kind in _ASSIGNMENTS for node in self.find(kind)]
        targets += [n.name for n in self.find(cst.AsName) if not isinstance(self.parent(n), cst.ImportAlias)]
        targets += [n.name for n in self.find(cst.MatchAs)] + [n.name for n in self.find(cst.MatchStar)]
        for node in targets:
            if isinstance(node, cst.Name):
                yield node.value, node
            elif isinstance(node, (cst.Tuple, cst.List)):
                targets += [element.value for element in node.elements]


def _is_part_of_a_word(code: str, start: int, end: int) -> bool:
    before = start > 0 and _WORD_PAIR.match(code, start - 1)
    return bool(before or _WORD_PAIR.match(code, end - 1))
