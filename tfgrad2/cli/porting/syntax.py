"""Refuse code that is broken or too deeply nested, before LibCST sees it.

LibCST's parser recurses in native code, where too deep a tree ends the process with no exception.
"""

from __future__ import annotations

import ast
import re
import symtable
import sys
import warnings

from tfgrad2.cli.porting.findings import Python2Refusal, Refusal

MAX_BYTES = 1_000_000
MAX_BRACKETS = 50
MAX_DEPTH = 500

_PYTHON_2 = re.compile(
    r"""\b(print|exec)([ \t]+[\w{~]|[ \t]*["'])       # print x
    | ^\s*(except|raise)\s+([\w.]+|\(.*\))\s*,        # except Error, error
    | \blambda\s*\( | \bdef\s+\w+\((.*,)?\s*\(         # lambda (a, b): a
    | <> | ` | \b[uU][rR]["'] | \b0\d+\b | \b(\d+|0x[\da-fA-F]+)[lL]\b
    | \basync\s*[=,)] | ^\s*(True|False)\s*=[^=]
    """,
    re.VERBOSE,
)
# `tokenize` would do, but on Python 3.12 it takes quadratic time over one long line.
_TOKEN = re.compile(
    r"""\#.* | \\\n
    | (?P<line>\n(?P<indent>[ \t]*)(?=(?P<word>\w+|[^\s\#])|))
    | (?P<comma>[,;]) | (?P<open>[(\[{]) | (?P<close>[)\]}])
    | (?P<chain>
        (?P<triple>"{3}|'{3})(?s:\\.|[^\\])*?(?:(?P=triple)|\Z)
        | (?P<quote>["'])(?:\\[\s\S]|[^\\\n])*?(?:(?P=quote)|(?=\n))
        | [-+*/%@&|^~.<>]+ | \b(?:and|or|not|if|for|await|lambda)\b
    )""",
    re.VERBOSE,
)
_TOO_DEEP = (
    f"The code is over the nesting limit of {MAX_BRACKETS} brackets or {MAX_DEPTH} chained operations."
)


def require_sound(code: str) -> None:
    """Refuse code that LibCST should not be given."""
    if len(code) > MAX_BYTES:
        raise Refusal(f"The code is over the size limit of {MAX_BYTES:,} bytes.")
    _require_shallow(code)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code)
    except (SyntaxError, ValueError) as error:
        raise _refusal(error, code) from None
    except (RecursionError, MemoryError):
        raise Refusal(_TOO_DEEP) from None


def require_valid(code: str) -> None:
    """Refuse code that Python would, in a third of the time: no tree is built."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(code, "<file>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        require_sound(code)


def _refusal(error: Exception, code: str) -> Refusal:
    if not isinstance(error, SyntaxError):
        return Refusal(f"This is not Python source: {error}.")
    line, column = error.lineno or 1, max(error.offset or 1, 1)
    text = "".join(code.split("\n")[line - 1 : line])
    if _PYTHON_2.search(text) or isinstance(error, TabError):
        return Python2Refusal(
            f"This looks like Python 2 ({error.msg}). Convert it to Python 3 first, as with `2to3 -w`.",
            line,
            column,
        )
    return Refusal(
        "Syntax error under Python {}.{}: {}.".format(*sys.version_info[:2], error.msg), line, column
    )


def _require_shallow(code: str) -> None:
    """Bound the depth of the tree: each `elif`, `lambda`, bracket and chained operator adds a level."""
    chains = [0]  # The operators since the last comma, for the statement and each open bracket.
    elifs: dict[int, int] = {}  # By indentation.
    depth = lambdas = 0
    for token in _TOKEN.finditer(code):
        kind = token.lastgroup
        if kind == "comma" or (kind == "line" and len(chains) == 1):
            depth, chains[-1] = depth - chains[-1], 0
        if kind == "line" and len(chains) == 1 and token["word"] is not None:
            indent, lambdas = len(token["indent"]), 0
            count = elifs.get(indent, 0) + 1 if token["word"] in ("elif", "else") else 0
            elifs = {**{i: n for i, n in elifs.items() if i < indent}, indent: count}
        elif kind in ("chain", "open"):
            depth, chains[-1] = depth + 1, chains[-1] + 1
            chains += [0] * (kind == "open")
            lambdas += token[0] == "lambda"
        elif kind == "close" and len(chains) > 1:
            depth -= chains.pop()
        if len(chains) > MAX_BRACKETS + 1 or depth + lambdas + sum(elifs.values()) > MAX_DEPTH:
            raise Refusal(_TOO_DEEP, code.count("\n", 0, token.end()) + 1)
