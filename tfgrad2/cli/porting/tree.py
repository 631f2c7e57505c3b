"""A parsed module, with the questions about its structure and its variables that the fixers ask."""

from __future__ import annotations

import collections
import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting.findings import Finding, Status
from tfgrad2.cli.porting.index import FUNCTIONS, NodeIndex

_IGNORE = re.compile(r"#\s*tfgrad2:\s*ignore\b(?:\[([^\]]*)\])?")


class SourceTree(NodeIndex):
    """Adds to the index what variables hold, who reads them, and which comments ignore a finding."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        # Fixers ask the same questions for each site, which would take quadratic time in a long module.
        self._texts: dict[cst.CSTNode, str] = {}
        self._reads: dict[str, dict[tuple[cst.CSTNode, ...], list[cst.Name]]] = {}
        self._ignores = [(c, match[1]) for c in self.find(cst.Comment) for match in _IGNORE.finditer(c.value)]

    # Structure.

    def function(self, node: cst.CSTNode) -> cst.FunctionDef | cst.Lambda | None:
        """The innermost function whose body holds `node`."""
        enclosing = (a for a in self.ancestors(node) if isinstance(a, FUNCTIONS))
        return next((function for function in enclosing if self.contains(function.body, node)), None)

    def block(self, node: cst.CSTNode) -> cst.CSTNode:
        """The innermost block, or the module, that holds `node`."""
        return next((a for a in self.ancestors(node) if isinstance(a, cst.BaseSuite)), self.module)

    def call_of(self, node: cst.CSTNode) -> cst.Call | None:
        """The call whose callee is `node`, if any."""
        parent = self.parent(node)
        return parent if isinstance(parent, cst.Call) and parent.func is node else None

    def text(self, node: cst.CSTNode) -> str:
        if node not in self._texts:
            self._texts[node] = " ".join(self.module.code_for_node(node).split())
        return self._texts[node]

    # Variables.

    def is_read(self, name: cst.Name) -> bool:
        """Whether `name` reads a variable, as opposed to binding one or naming an attribute or keyword."""
        parent = self.parent(name)
        if isinstance(parent, cst.Attribute) and parent.attr is name:
            return False
        if isinstance(parent, cst.Arg):
            return parent.value is name
        if isinstance(parent, (cst.Param, cst.FunctionDef, cst.ClassDef)) and parent.name is name:
            return False
        if any(type(a) in (cst.Import, cst.ImportFrom) for a in self.ancestors(name)):
            return False
        return name not in self.bindings(name.value, name)

    def reads(self, variable: cst.Name) -> list[cst.Name]:
        """Every read of the variable that `variable` names."""
        label = variable.value
        if label not in self._reads:
            self._reads[label] = collections.defaultdict(list)
            for name in self.find(cst.Name):
                if name.value == label and self.is_read(name):
                    self._reads[label][tuple(self.bindings(label, name))].append(name)
        return self._reads[label][tuple(self.bindings(label, variable))]

    def assigned(self, target: cst.CSTNode) -> cst.BaseExpression | None:
        """The expression that `target` is bound to by `=` or `with ... as`."""
        parent = self.parent(target)
        statement = self.parent(parent)
        if isinstance(parent, cst.AnnAssign) and parent.target is target:
            return parent.value
        if isinstance(parent, cst.AssignTarget) and isinstance(statement, cst.Assign):
            return statement.value
        if isinstance(parent, cst.AsName) and isinstance(statement, cst.WithItem):
            return statement.item
        return None

    def values(self, expression: cst.CSTNode) -> list[cst.BaseExpression]:
        """The expressions assigned in this module to a variable, or to an attribute spelled the same."""
        targets: list[Any] = []
        if isinstance(expression, cst.Name):
            targets = self._reaching(expression)
        elif isinstance(expression, cst.Attribute):
            alike = (a for a in self.find(cst.Attribute) if a.attr.value == expression.attr.value)
            targets = [a for a in alike if self.text(a) == self.text(expression)]
        return [value for value in map(self.assigned, targets) if value is not None]

    def _reaching(self, read: cst.Name) -> list[cst.CSTNode]:
        """The bindings whose value `read` may see: not those that are overwritten first, or come too late."""
        bindings, function = self.bindings(read.value, read), self.function(read)
        if any(self.function(binding) is not function for binding in bindings):
            return bindings
        values = {binding: self.assigned(binding) for binding in bindings}
        certain = [
            binding
            for binding, value in values.items()
            if value and self.precedes(value, read) and self.contains(self.block(binding), read)
        ]
        if not certain:
            return bindings
        last = certain[-1]
        loops = [a for a in self.ancestors(read) if isinstance(a, (cst.For, cst.While))]
        reach = [read, *(loop for loop in loops if not self.contains(loop, last))][-1]
        later = bindings[bindings.index(last) :]
        return [binding for binding in later if not self.precedes(reach, values[binding] or binding)]

    def sources(self, expression: cst.BaseExpression) -> list[cst.BaseExpression]:
        """What `expression` may stand for: variables are followed to the values that they were given."""
        seen, sources = [expression], []
        for current in seen:
            if isinstance(current, cst.IfExp):
                values = [current.body, current.orelse]
            elif isinstance(current, cst.BooleanOperation):
                values = [current.left, current.right]
            else:
                values = self.values(current)
            seen += [value for value in values if value not in seen]
            sources += [] if values else [current]
        return sources

    def arguments(self, parameter: cst.Param) -> list[cst.BaseExpression]:
        """What the calls in this module pass for a parameter, if no other function has the same name."""
        function = self.parent(self.parent(parameter))
        if not isinstance(function, cst.FunctionDef):
            return []
        owner = self.parent(self.block(function))
        named = owner if isinstance(owner, cst.ClassDef) and function.name.value == "__init__" else function
        definitions: list[Any] = [*self.find(cst.FunctionDef), *self.find(cst.ClassDef)]
        if sum(definition.name.value == named.name.value for definition in definitions) > 1:
            return []
        found = (
            argument(call, parameter_position(function, parameter), parameter.name.value)
            for call in self.find(cst.Call)
            if last_name(call) == named.name.value
            if isinstance(call.func, cst.Name) or isinstance(owner, cst.ClassDef)
        )
        return [value for value in found if value is not None]

    def results(self, function: cst.FunctionDef | cst.Lambda) -> list[cst.BaseExpression]:
        """The expressions that a function returns."""
        if isinstance(function, cst.Lambda):
            return [function.body]
        own = (r for r in self.find(cst.Return, function) if self.function(r) is function)
        return [statement.value for statement in own if statement.value is not None]

    # Findings.

    def finding(self, node: cst.CSTNode, code: str, text: str, status: Status) -> Finding:
        return Finding(*self.position(node), code, text, status)

    def is_ignored(self, node: cst.CSTNode, *codes: str) -> bool:
        """Whether a comment on the statement of `node`, or on its header, ignores one of `codes`."""
        heads = (cst.BaseSmallStatement, cst.Decorator, cst.BaseCompoundStatement)
        statement = next(a for a in (node, *self.ancestors(node)) if isinstance(a, heads))
        line: Any = self.parent(statement) if isinstance(statement, cst.BaseSmallStatement) else statement
        # A header's comment is the only part of its block that counts.
        body = line.body.body if isinstance(getattr(line, "body", None), cst.IndentedBlock) else []
        above = [*getattr(line, "leading_lines", ()), *getattr(line, "decorators", ())]
        lists = [
            listed
            for comment, listed in self._ignores
            if self.contains(line, comment) and not any(self.contains(part, comment) for part in above)
            if not body or self.precedes(comment, body[0])
        ]
        return any(listed is None or any(code in listed for code in codes) for listed in lists)


def parameter_position(function: cst.FunctionDef | cst.Lambda, parameter: cst.Param) -> int | None:
    """The index of a parameter, not counting `self`. None if it is keyword-only."""
    passed = [p for p in function.params.params if p.name.value not in ("self", "cls")]
    return passed.index(parameter) if parameter in passed else None


def argument(call: cst.Call, position: int | None, keyword: str) -> cst.BaseExpression | None:
    """One argument of a call, given by position or by keyword."""
    for index, arg in enumerate(call.args):
        if arg.keyword.value == keyword if arg.keyword else index == position and not arg.star:
            return arg.value
    return None


def last_name(node: cst.CSTNode) -> str:
    """`c`, for `c`, `a.b.c` and `a.b.c()`."""
    node = node.func if isinstance(node, cst.Call) else node
    node = node.attr if isinstance(node, cst.Attribute) else node
    return node.value if isinstance(node, cst.Name) else ""


def literal(node: cst.CSTNode | None) -> str | None:
    """The value of a plain string literal."""
    return node.raw_value if isinstance(node, cst.SimpleString) else None
