"""Changes to a module, collected from the fixers and then made in one pass. No comment is lost."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Callable, Sequence

import libcst as cst

from tfgrad2.cli.porting.tree import SourceTree


class Edits:
    """The changes that the fixers have asked for.

    Attributes:
        dropped: The nodes that will be gone, so that the variables which they read may go too.
        uses_compat: The nodes at which `tfgrad2` must have been imported.
    """

    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self.dropped: list[cst.CSTNode] = []
        self.uses_compat: list[cst.CSTNode] = []
        self._variables: set[str] = set()
        self._changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = collections.defaultdict(list)
        self._splices: dict[cst.CSTNode, Callable[[Any], list[Any]]] = {}

    def change(self, node: cst.CSTNode, function: Callable[[Any], Any]) -> None:
        """Put `function(node)` in place of `node`. It gets the node with the edits inside it made."""
        self._changes[node].append(function)

    def replace(self, node: cst.BaseExpression, new: cst.BaseExpression) -> None:
        self.dropped.append(node)
        self.change(node, lambda old: new.deep_clone().with_changes(lpar=old.lpar, rpar=old.rpar))
        comments = lost_comments([node], [*node.lpar, *node.rpar])
        if comments:
            line = next(a for a in self.tree.ancestors(node) if hasattr(a, "leading_lines"))
            self.change(line, lambda old: old.with_changes(leading_lines=[*old.leading_lines, *comments]))

    def compat(self, name: str, at: cst.CSTNode) -> cst.BaseExpression:
        """The expression `tfgrad2.compat.<name>`."""
        self.uses_compat.append(at)
        return cst.parse_expression(f"tfgrad2.compat.{name}")

    def variable(self, stem: str) -> cst.Name:
        """A name that the module does not use."""
        taken = {name.value for name in self.tree.find(cst.Name)} | self._variables
        candidates = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        name = next(candidate for candidate in candidates if candidate not in taken)
        self._variables.add(name)
        return cst.Name(name)

    def splice(self, statement: cst.CSTNode, function: Callable[[Any], list[Any]]) -> None:
        """Put any number of statements in place of one. After an earlier splice, in place of its last."""
        earlier = self._splices.get(statement, lambda node: [node])

        def both(node: Any) -> list[Any]:
            statements = earlier(node)
            return [*statements[:-1], *function(statements[-1])] if statements else []

        self._splices[statement] = both

    def remove(self, statement: cst.CSTNode) -> None:
        self.dropped.append(statement)
        self.splice(statement, lambda _: [])

    def unwrap(self, statement: cst.BaseCompoundStatement, block: Callable[[Any], cst.BaseSuite]) -> None:
        """Put the statements of one block in place of the compound statement that holds it."""

        def statements(node: Any) -> list[Any]:
            suite: Any = block(node)
            if isinstance(suite, cst.SimpleStatementSuite):
                return [cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)]
            return list(suite.body)

        self.splice(statement, statements)

    def is_dropped(self, node: cst.CSTNode) -> bool:
        return not {node, *self.tree.ancestors(node)}.isdisjoint(self.dropped)

    def is_changed(self, node: cst.CSTNode) -> bool:
        return node in self._changes

    def __bool__(self) -> bool:
        return bool(self._changes or self._splices)

    def apply(self) -> cst.Module:
        return self.tree.module.visit(_Transformer(self.tree, self._changes, self._splices))


class _Transformer(cst.CSTTransformer):
    def __init__(self, tree: SourceTree, changes: dict[Any, Any], splices: dict[Any, Any]) -> None:
        self._changes, self._splices = changes, splices
        self._emptied: set[cst.CSTNode] = set()
        self._above_an_edit = {a for node in (*changes, *splices) for a in tree.ancestors(node)}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._above_an_edit

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = updated_node
        if isinstance(node, (cst.SimpleStatementLine, cst.SimpleStatementSuite)):
            node = self._small_statements(original_node, node)
        elif isinstance(node, (cst.IndentedBlock, cst.Module)):
            node = self._block(original_node, node)
        for change in self._changes.get(original_node, ()):
            node = change(node)
        return node

    def _spliced(self, original: Any, node: Any) -> list[Any]:
        return self._splices[original](node) if original in self._splices else [node]

    def _small_statements(self, original: Any, line: Any) -> Any:
        if not any(statement in self._splices for statement in original.body):
            return line
        body = [new for pair in zip(original.body, line.body) for new in self._spliced(*pair)]
        if not body:
            if isinstance(line, cst.SimpleStatementLine):
                self._emptied.add(line)
                return line
            body = [cst.Pass()]
        body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        if isinstance(line, cst.SimpleStatementLine):
            line = line.with_changes(leading_lines=[*line.leading_lines, *lost_comments(line.body, body)])
        return line.with_changes(body=body)

    def _block(self, original: Any, block: Any) -> Any:
        body: list[Any] = []
        carried: list[cst.EmptyLine] = []
        changed = False
        for old, statement in zip(original.body, block.body):
            new = [s for s in self._spliced(old, statement) if s not in self._emptied]
            if not any(s is statement for s in new):
                changed = True
                carried = _join(carried, [*statement.leading_lines, *_lost_inside(statement, new)])
            if new and carried:
                new[0] = new[0].with_changes(leading_lines=_join(carried, new[0].leading_lines))
                carried = []
            body += new
        if not changed and len(body) == len(block.body):
            return block
        if isinstance(block, cst.IndentedBlock):
            body = body or [cst.SimpleStatementLine([cst.Pass()])]
            while not _is_blank(original.body[0].leading_lines[:1]) and _is_blank(body[0].leading_lines[:1]):
                body[0] = body[0].with_changes(leading_lines=body[0].leading_lines[1:])
        footer = [*(line for line in carried if line.comment), *block.footer]
        return block.with_changes(body=body, footer=footer)


def compat_v1(module: cst.BaseExpression) -> cst.Attribute:
    """`module.compat.v1`."""
    return cst.Attribute(cst.Attribute(module, cst.Name("compat")), cst.Name("v1"))


def by_keyword(arg: cst.Arg, keyword: str) -> cst.Arg:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return arg if arg.keyword else arg.with_changes(keyword=cst.Name(keyword), equal=tight)


def lost_comments(old: Sequence[cst.CSTNode], new: Sequence[cst.CSTNode]) -> list[cst.EmptyLine]:
    """The comments in `old` that are not in `new`, each on a line of its own."""
    kept = set(_comments(new))
    return [cst.EmptyLine(comment=comment) for comment in _comments(old) if comment not in kept]


def _comments(nodes: Sequence[cst.CSTNode]) -> list[cst.Comment]:
    """As `libcst.matchers.findall`, whose module takes as long to import as the rest of LibCST."""
    found = []

    class Collector(cst.CSTVisitor):
        def visit_Comment(self, node: cst.Comment) -> None:
            found.append(node)

    for node in nodes:
        node.visit(Collector())
    return found


def _lost_inside(statement: Any, new: list[Any]) -> list[cst.EmptyLine]:
    return lost_comments([statement], [*statement.leading_lines, *new])


def _is_blank(lines: Sequence[cst.EmptyLine]) -> bool:
    return bool(lines) and all(line.comment is None for line in lines)


def _join(first: Sequence[cst.EmptyLine], second: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """Both runs of lines. Where blank lines meet, they do not add up."""
    overlap = 0
    while overlap < min(len(first), len(second)) and _is_blank([first[-1 - overlap], second[overlap]]):
        overlap += 1
    return [*first, *second[overlap:]]
