"""A Jupyter notebook: its code cells as one module, and back.

A marker statement starts each cell, and another stands in for each line of IPython syntax. A cell that does
not parse even so is left out. Only the `source` of a changed cell is written again, so the rest of the JSON
keeps its every byte. IPython's own transformer would not serve: its output cannot be mapped back to the cell.
"""

from __future__ import annotations

import io
import json
import re
import textwrap
import tokenize
from dataclasses import dataclass
from typing import Any, Iterator

from tfgrad2.cli.porting import mentions, source_text, syntax
from tfgrad2.cli.porting.findings import Refusal

MAX_BYTES = 100_000_000

MARK = "__tfgrad2_"
_CELL = f"{MARK}cell__"
_STAND_IN = re.compile(rf"{MARK}magic_(\d+)__")
_MAGIC = re.compile(
    r"""\s*(?:[%!?]                                         # %time, !ls, ?help
    |[,;/]\w                                                # /f 1, 2
    |(?:[\w.,()* ]|\[[^\]=]*\])+=\s*[%!]                    # files = !ls
    |(?:[\w.*]|\[[^\]]*\])+\?\??\s*$                        # tf.identity?
    |(?:pip|conda|cd|ls|cat|mkdir|rm|rmdir|cp|mv|run|env|set_env|time|timeit|matplotlib|pylab|load_ext|reload_ext
        |autoreload|tensorboard|reset|config|store)[ ]+(?:[\w~/"']|-[-\w]|\.[./\s])
    )""",
    re.VERBOSE,
)
_RUNS_PYTHON = r"(?:time|timeit|capture|prun)\b"
_FOREIGN_CELL = re.compile(rf"\s*(?:%%{_RUNS_PYTHON}.*\n\s*)*%%(?!{_RUNS_PYTHON})")
_INDENT = re.compile(r"(?m)^[ \t]*(?=\S)")
_IMPORTED = re.compile(r"\b(?:import|from) +(\w+)")
_SPACE = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class _Cell:
    number: int
    source: str
    code: str
    indent: str | None  # What IPython takes off every line. None if the lines do not all have it.


class Notebook:
    """The same interface as `Script`. Cells are numbered from 1, Markdown cells included.

    Args:
        data: The file.
        wanted: What a cell must mention for the fixers to need it.

    Attributes:
        refused: The cells that are wanted and do not parse: why, and their source.
        skipped: A remark for each other cell that may hold a gradient in code that is not read.
    """

    def __init__(self, data: bytes, wanted: re.Pattern[str]) -> None:
        self._wanted = wanted
        self._magics: list[str] = []
        self._cells: list[_Cell] = []
        self.opaque = ""
        self.refused: list[tuple[Refusal, str]] = []
        self.skipped: list[str] = []
        try:
            self._text = data.decode("utf-8")
            sources = _python_sources(json.loads(data))
        except json.JSONDecodeError as error:
            raise Refusal(f"The notebook is not JSON: {error.msg}.", error.lineno, error.colno) from None
        except UnicodeDecodeError:
            raise Refusal("The notebook is not valid UTF-8.") from None
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise Refusal("The JSON is not a notebook: expected `cells`, each with a `source`.") from None
        if not any(wanted.search(source) for source in sources.values()):
            self.code = "\n".join(sources.values())  # No fixer will run, so it need not parse.
            return
        for number, source in sources.items():
            self._read_cell(number, source)
        self.code = "".join(f"{_CELL}\n{cell.code}" for cell in self._cells)

    def locate(self, line: int) -> tuple[int | None, int]:
        for cell in self._cells:
            length = cell.code.count("\n") + 1
            if line <= length or cell is self._cells[-1]:
                return cell.number, max(line - 1, 1)
            line -= length
        return None, line

    def encode(self, code: str) -> bytes:
        text, is_ascii = self._text, self._text.lstrip("\ufeff").isascii()
        spans = _source_spans(text)
        for cell, new in reversed(list(zip(self._cells, code.split(f"{_CELL}\n")[1:]))):
            if new != cell.code:
                start, end = spans[cell.number]
                if cell.indent is None:
                    before, after = source_text.normalise(cell.source), self._unmask(new)
                else:
                    before, after = (textwrap.indent(self._unmask(c), cell.indent) for c in (cell.code, new))
                source = source_text.carry(cell.source, before, after)
                text = text[:start] + _dump(source, text[start:end], is_ascii) + text[end:]
        return text.encode("utf-8")

    def _read_cell(self, number: int, source: str) -> None:
        code, known = source_text.normalise(source), len(self._magics)
        if _FOREIGN_CELL.match(code):
            self._leave_unread(number, source, "under a cell magic")
            return
        try:
            code, indent = self._as_python(code)
        except Refusal as refusal:
            if self._wanted.search(source):
                refusal.cell = number
                self.refused.append((refusal, source))
                self.opaque += source + "\n"
            else:
                self._leave_unread(number, source, "in code that does not parse")
        else:
            self._cells.append(_Cell(number, source, code, indent))
            self._leave_unread(number, "".join(self._magics[known:]), "in a line magic")

    def _as_python(self, cell: str) -> tuple[str, str | None]:
        """The code that IPython runs for a cell, and the cell's `indent`.

        IPython 9 takes off the indentation that all lines share, and earlier ones that of the first line.
        """

        def without(indent: str) -> str:
            code = self._mask(re.sub(f"(?m)^{indent}", "", cell))
            syntax.require_sound(code)
            return code

        indents = _INDENT.findall(cell)
        shared = min(indents, key=len, default="")
        try:
            return without(shared), shared
        except Refusal:
            return without(indents[0]), None

    def _leave_unread(self, number: int, text: str, where: str) -> None:
        self.opaque += text + "\n"
        imported = _IMPORTED.findall(text)
        found = sorted(
            {
                *mentions.IDIOM.findall(text),
                *mentions.RULE.findall(text),
                *filter(self._wanted.fullmatch, imported),
            }
        )
        if found:
            self.skipped.append(f"cell {number} mentions {', '.join(found)} {where}")

    def _mask(self, source: str) -> str:
        code, indent, continued = "", "", False
        for line in source_text.split(source):
            if continued or (_MAGIC.match(line) and _ends_statement(code)):
                own = line[: len(line) - len(line.lstrip(" \t"))]
                if not continued:
                    indent = own if code.strip() else ""
                # A line that must move keeps its indentation in the stand-in's text.
                self._magics.append(line[len(indent) :] if own.startswith(indent) else "\0" + line)
                continued = line.endswith("\\\n")
                line = f"{indent}{MARK}magic_{len(self._magics) - 1}__\n"
            code += line
        return code

    def _unmask(self, code: str) -> str:
        def restore(line: str) -> str:
            match = _STAND_IN.search(line)
            return (line[: match.start()] + self._magics[int(match[1])]).split("\0")[-1] if match else line

        return "".join(map(restore, source_text.split(code)))


def _python_sources(notebook: Any) -> dict[int, str]:
    """The source of each code cell by its number, or nothing if the notebook is in another language."""
    metadata = notebook.get("metadata", {})
    language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
    if not (language or "python").lower().startswith("python"):
        return {}
    cells = [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]
    return {
        number: "".join(cell["source" if "source" in cell else "input"])
        for number, cell in enumerate(cells, 1)
        if cell["cell_type"] == "code"
    }


def _source_spans(text: str) -> dict[int, Any]:
    """Where the source of each cell starts and ends in the JSON, by the cell's number."""
    top = _members(text, text.index("{"))
    sheets = (
        [_members(text, i) for i, _ in _items(text, top["worksheets"][0])] if "worksheets" in top else [top]
    )
    cells = [_members(text, i) for sheet in sheets for i, _ in _items(text, sheet["cells"][0])]
    return {number: cell.get("source") or cell.get("input") for number, cell in enumerate(cells, 1)}


def _ends_statement(code: str) -> bool:
    """Whether the next line starts a statement, and is not inside brackets or a string."""
    try:
        list(tokenize.generate_tokens(io.StringIO(code).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _items(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The spans of the values in the JSON array at `start`, or of the keys and values in the object."""
    position, decoder = start + 1, json.JSONDecoder()
    while True:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        if text[position] in "]}":
            return
        start, (_, position) = position, decoder.raw_decode(text, position)
        yield start, position


def _members(text: str, start: int) -> dict[Any, tuple[int, int]]:
    spans = list(_items(text, start))
    return {json.loads(text[slice(*key)]): value for key, value in zip(spans[::2], spans[1::2])}


def _dump(source: str, like: str, ascii_only: bool) -> str:
    """`source` as JSON, laid out as `like` is."""
    spans = list(_items(like, 0)) if like.startswith("[") else []
    if not spans:
        return json.dumps(source, ensure_ascii=ascii_only)
    opening, closing = like[: spans[0][0]], like[spans[-1][1] :]
    separator = like[spans[0][1] : spans[1][0]] if len(spans) > 1 else "," + opening[1:]
    items = [json.dumps(line, ensure_ascii=ascii_only) for line in source_text.split(source)]
    return opening + separator.join(items) + closing if items else "[]"
