"""One fixer a file. A fixer is a function `run(port)`: it reports what it finds, and asks for its edits.

Here, as in the rest of tfgrad2, a *rule* is the user's gradient function.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable

import libcst as cst

from tfgrad2.cli.porting.edits import Edits
from tfgrad2.cli.porting.findings import Finding, Status
from tfgrad2.cli.porting.index import Node
from tfgrad2.cli.porting.sites import OverrideSite, Sites
from tfgrad2.cli.porting.tree import SourceTree


@dataclass(frozen=True)
class Port:
    """The work on one module.

    Attributes:
        is_shared: Whether other files may use a global or attribute of this name.
        rule_bodies: The functions that run in a backward pass.
        tf1: Whether the module is to run on `tfgrad2.tf1`.
        held: The callees of the scopes and registrations that must stay as they are.
    """

    tree: SourceTree
    sites: Sites
    edits: Edits
    is_shared: Callable[[str], bool]
    rule_bodies: list[Any]
    tf1: bool
    findings: list[Finding] = field(default_factory=list)
    held: set[cst.CSTNode] = field(default_factory=set)

    def report(self, node: cst.CSTNode, code: str, status: Status, text: str) -> bool:
        """Record a finding. False means that a comment ignores it, and the code must not change."""
        if self.tree.is_ignored(node, code):
            return False
        finding = self.tree.finding(node, code, text, status)
        if finding not in self.findings:
            self.findings.append(finding)
        return True

    def in_rules(self, kind: type[Node]) -> list[Node]:
        """The nodes of one class in the bodies of the gradient rules, in source order."""
        found = {node for function in self.rule_bodies for node in self.tree.find(kind, function.body)}
        return sorted(found, key=self.tree.order)

    @property
    def ported_scopes(self) -> list[OverrideSite]:
        """The scopes that this run rewrites."""
        return [scope for scope in self.sites.scopes if scope.graph and scope.callee not in self.held]
