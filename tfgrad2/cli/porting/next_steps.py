"""What is left to do after `migrate`, for the files at hand."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Sequence

from tfgrad2.cli.porting import files
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.outcome import Outcome
from tfgrad2.cli.terminal import counted

_REQUIREMENTS = ("requirements*", "setup.py", "setup.cfg", "pyproject.toml", "environment.y*ml", "Pipfile")
_WITHOUT_A_GRADIENT = {"TG003", "TG015"}
_FAIL_ON_TF2 = ("TG014", "TG016")
_MAX_LISTED = 5


def describe(paths: Sequence[Path], outcomes: Sequence[Outcome], written: bool, tf1: bool) -> list[str]:
    """The lines that end the output of `migrate`: a numbered list, or nothing if no step applies."""
    changed = [outcome for outcome in outcomes if outcome.is_changed]
    has_gradients = any(set(outcome.fixed) - _WITHOUT_A_GRADIENT for outcome in changed)
    old = [outcome.path for outcome in outcomes if outcome.is_tf1]
    steps = []
    if has_gradients and not written:
        steps.append(
            "Before you add --write, run the old program on TF 1.15: "
            "tfgrad2 record --steps 5 truth.npz SCRIPT"
        )
    if tf1:
        steps += _edits_by_hand(outcomes)
    graph_api = sorted({f"tf.{name}" for outcome in outcomes for name in outcome.graph_api})
    if graph_api:
        steps.append(
            f"The code uses {', '.join(graph_api)}. To run it on TF2 as it is, add --tf1 to this command, "
            "in place of tf_upgrade_v2."
        )
    elif changed and old:
        steps.append(f"Port the rest of the TF1 API: {_upgrade_command(paths, old)}")
    requirement = "tfgrad2[tf1]" if tf1 else "tfgrad2"
    if any(b"tfgrad2" in outcome.after for outcome in changed) and not _is_required(requirement, paths):
        steps.append(f"Add {requirement} to the project's requirements: the ported code imports it.")
    if has_gradients:
        steps.append(
            f"Prove the port: tfgrad2 compare --steps 5 {'--strict ' if tf1 else ''}truth.npz SCRIPT"
        )
        steps[-1] += " (`tfgrad2 record` makes truth.npz from the old program)" if written else ""
    return ["Next steps:", *(f"  {number}. {step}" for number, step in enumerate(steps, 1))] if steps else []


def _edits_by_hand(outcomes: Sequence[Outcome]) -> list[str]:
    """Tell the findings that keep the code from running on TF2 from those that only a tape meets."""
    left = [(o.path, f) for o in outcomes for f in o.findings if f.status is Status.MANUAL]
    urgent = [(path, finding) for path, finding in left if finding.code in _FAIL_ON_TF2]
    steps = []
    if urgent:
        codes = " and ".join(sorted({finding.code for _, finding in urgent}))
        paths = list(dict.fromkeys(path.as_posix() for path, _ in urgent))
        where = ", ".join(paths) if len(paths) <= _MAX_LISTED else counted(len(paths), "file")
        steps.append(f"Edit {where} by hand, at {codes} above: TF2 cannot run that code as TF1 did.")
    later = sorted({finding.code for _, finding in left}.difference(_FAIL_ON_TF2))
    if later:
        steps.append(f"Leave {', '.join(later)} until you replace sessions with tapes.")
    return steps


def _upgrade_command(paths: Sequence[Path], old: Sequence[Path]) -> str:
    """It writes a copy: with `--inplace`, `tf_upgrade_v2` empties a file that it cannot parse."""
    if len(old) == 1 and old[0] in paths:
        kind, source, target = "file", old[0], old[0].with_name(f"{old[0].stem}_v2{old[0].suffix}")
    else:
        source = next((p for p in paths if all(p in file.parents for file in old)), old[0].parent)
        while not all(source in file.parents for file in old) and source != source.parent:
            source = source.parent
        kind, target = "tree", Path(f"{os.path.abspath(source)}_v2")
    names = [shlex.quote(files.shown(path)) for path in (source, target)]
    return f"tf_upgrade_v2 --in{kind} {names[0]} --out{kind} {names[1]}"


def _is_required(requirement: str, paths: Sequence[Path]) -> bool:
    """Whether the nearest list of requirements, in or above each of the paths, has `requirement`."""
    folders = {path.resolve() if path.is_dir() else path.resolve().parent for path in paths}
    return all(_is_listed(requirement, folder) for folder in folders)


def _is_listed(requirement: str, start: Path) -> bool:
    for folder in (start, *start.parents):
        lists = [files.read_if_possible(path) for pattern in _REQUIREMENTS for path in folder.glob(pattern)]
        if lists:
            return any(requirement.encode() in data for data in lists)
    return False
