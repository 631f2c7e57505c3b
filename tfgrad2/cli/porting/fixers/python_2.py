"""TG111: a module parses as Python 3, but uses a name that only Python 2 has. tfgrad2 needs Python 3."""

from __future__ import annotations

import re

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree

_BUILTINS = {"xrange", "unicode", "unichr", "basestring", "raw_input", "execfile", "reduce"}
_MODULES = {"cPickle", "cStringIO", "StringIO", "urllib2", "urlparse", "ConfigParser", "Queue", "Tkinter"}
_VERSION_TEST = re.compile(r"(?i)py_?[23]|version")
_TEXT = "Only Python 2 has `{}`, and the port needs Python 3. Convert the code first, as with `2to3 -w`."


def run(port: Port) -> None:
    tree = port.tree
    found = [pair for s in names.import_statements(tree) for pair in names.imports(s)]
    found = [(node, name) for node, name in found if name.partition(".")[0] in _MODULES]
    if not tree.find(cst.ImportStar):  # That may bring in any name.
        builtins = (name for name in tree.find(cst.Name) if name.value in _BUILTINS and tree.is_read(name))
        found += [(name, name.value) for name in builtins if not tree.bindings(name.value, name)]
    for node, name in found:
        if not _is_for_python_2_only(tree, node):
            port.report(node, "TG111", Status.NOTE, _TEXT.format(name))
            return


def _is_for_python_2_only(tree: SourceTree, node: cst.CSTNode) -> bool:
    """Whether `node` is under a `try` or a test of the version, as in code for both Pythons."""
    return any(
        isinstance(owner, cst.Try)
        or (isinstance(owner, (cst.If, cst.IfExp)) and _VERSION_TEST.search(tree.text(owner.test)))
        for owner in tree.ancestors(node)
    )
