"""Run the fixers over the code of one module."""

from __future__ import annotations

import contextlib
import gc
import itertools
import re
import sys
from typing import Callable, Collection, Iterator

import libcst as cst

from tfgrad2.cli.porting import rule_bodies, sites, source_text, syntax
from tfgrad2.cli.porting.edits import Edits
from tfgrad2.cli.porting.findings import Finding, Refusal, Status
from tfgrad2.cli.porting.fixers import (
    Port,
    borrowed_graphs,
    built_models,
    changing_globals,
    defuns,
    graph_walking,
    imports,
    kernels,
    leftovers,
    map_keys,
    missing_names,
    old_keras,
    override_maps,
    private_tables,
    py_funcs,
    python_2,
    registrations,
    tf1_imports,
    where,
)
from tfgrad2.cli.porting.tree import SourceTree

# A fixer may rely on what the earlier ones have left alone or removed.
_FIXERS = (
    graph_walking,
    override_maps,
    py_funcs,
    defuns,
    registrations,
    private_tables,
    borrowed_graphs,
    built_models,
    where,
    kernels,
    changing_globals,
    map_keys,
)
_WITH_TF1 = (missing_names, old_keras)
_CLEAN_UP = (leftovers, imports)


def _never(name: str) -> bool:
    return False


def check(code: str, is_rule: Callable[[str], bool] = _never, tf1: bool = False) -> list[Finding]:
    """What the fixers find in `code`. The arguments are those of `port`."""
    with _guarded(code):
        work = _run(code, lambda name: True, is_rule, tf1)
        return [finding for finding in work.findings if finding.status is not Status.NOTE]


def port(
    code: str,
    is_shared: Callable[[str], bool],
    is_rule: Callable[[str], bool] = _never,
    tf1: bool = False,
    own_modules: Collection[str] = (),
) -> tuple[str, list[Finding]]:
    """The ported code, and the findings and notes about the original.

    Args:
        code: A module whose lines end in line feeds.
        is_shared: Whether other files may use a global or attribute of this name.
        is_rule: Whether another file may use the function of this name as a gradient.
        tf1: Whether to import `tfgrad2.tf1` in place of TensorFlow and Keras.
        own_modules: Which of `tensorflow` and `keras` are the project's own modules, and so stay.
    """
    with _guarded(code):
        work = _run(code, is_shared, is_rule, tf1)
        for fixer in _CLEAN_UP if work.edits else ():
            fixer.run(work)
        if tf1:
            tf1_imports.run(work, own_modules)
        if not work.edits:
            return code, work.findings
        python_2.run(work)  # These two only add notes, which are printed once, with the change.
        changing_globals.note_own_state(work)
        return _carry(code, work.tree.module.code, work.edits.apply().code), work.findings


def _carry(code: str, printed: str, ported: str) -> str:
    """Apply the port's changed lines to `code`. LibCST's own print drops form feeds and some last lines."""
    written, kept = source_text.split(code), source_text.split(printed)
    alike = ("".join(first.split()) == "".join(second.split()) for first, second in zip(written, kept))
    count = sum(itertools.takewhile(bool, alike))
    footer, printed_footer = "".join(written[count:]), "".join(kept[count:])
    if re.search(r"(?m)^\s*[^\s#]", footer) or not ported.endswith(printed_footer):
        raise Refusal("LibCST cannot print this file back as it is written.")
    before, after = (whole[: len(whole) - len(printed_footer)] for whole in (printed, ported))
    return source_text.carry("".join(written[:count]), before, after) + footer


def _run(code: str, is_shared: Callable[[str], bool], is_rule: Callable[[str], bool], tf1: bool) -> Port:
    tree = SourceTree(code)
    found = sites.find(tree)
    work = Port(tree, found, Edits(tree), is_shared, rule_bodies.find(tree, found, is_rule), tf1)
    for fixer in (*_FIXERS, *_WITH_TF1) if tf1 else _FIXERS:
        fixer.run(work)
    return work


@contextlib.contextmanager
def _guarded(code: str) -> Iterator[None]:
    """Set the interpreter up for LibCST, and turn whatever goes wrong into a `Refusal`."""
    syntax.require_sound(code)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10 * syntax.MAX_DEPTH))  # LibCST takes a few frames for each level.
    collects = gc.isenabled()
    gc.disable()  # The collector would walk the growing tree again and again, and find nothing to free.
    try:
        yield
    except cst.ParserSyntaxError as error:
        raise Refusal("LibCST cannot parse this line. A newer LibCST may.", error.editor_line) from None
    except RecursionError:
        raise Refusal("The code is nested too deeply to port.") from None
    except Refusal:
        raise
    except Exception as error:  # One odd file must not end the run over a whole tree.
        raise Refusal(f"tfgrad2 failed on this file, which is a bug: {error!r}.") from error
    finally:
        sys.setrecursionlimit(limit)
        if collects:
            gc.enable()
