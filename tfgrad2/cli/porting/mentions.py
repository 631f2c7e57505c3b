"""What can be told from a file's text alone. These searches decide which files are worth a parse.

A pattern that starts with a fixed word is many times as fast as one that starts with a choice or with `\\b`.
"""

from __future__ import annotations

import re

from tfgrad2.cli.porting import stock_names

_IDIOMS = (
    "gradient_override_map",
    "RegisterGradient",
    "py_func",
    "gradient_registry",
    "_gradient_op_type",
    "Defun",
)
_RULE = (
    r"def[ \t]+(\w+)\(\s*(?:(?:self|cls),\s*)?(?:(?:\w*_)?op|operation|_)(?::[\w. ]+)?,\s*"
    r"(?:\*\w+|\w*grad\w*|g\d?|d_?(?:[a-z]|out\w*|loss\w*)\d?)\b"
)

IDIOM = re.compile(r"(?:{})\b".format("|".join(_IDIOMS)))
#: What `--tf1` has to read as well: a name of TensorFlow or Keras, in an import or in use.
IDIOM_OR_TENSORFLOW = re.compile(
    rf"{IDIOM.pattern}|\b(?:tensorflow|tensorflow_core|keras|tfgrad2\.tf1)\b|\btf\."
)
#: A function that takes an op and a gradient, as a rule does. The group is its name.
RULE = re.compile(_RULE)

_RULE_IN_BYTES = re.compile(_RULE.encode())
_PRINT_STATEMENT = re.compile(rb"""print ["'\w>]""")
_TENSORFLOW_ALIAS = re.compile(r"import\s[\w., ]*?\btensorflow(?![\w.])(?:[ \t]+as[ \t]+(\w+))?")
_TENSORFLOW_OR_V1_ALIAS = re.compile(r"tensorflow(?:\.compat\.v1)?[ \t]+as[ \t]+(\w+)")
_GRAPH_API = r"(placeholder|layers|contrib)\b"
_GRAPH_API_IMPORT = re.compile(rf"from tensorflow(?:\.compat\.v1)? import (?:[\w, (]*[ ,(])?{_GRAPH_API}")
_NOT_CODE = re.compile(r"""#.*|("{3}|'{3})[\s\S]*?\1|(["'])(?:\\.|[^\\\n])*?\2""")


def idioms(data: bytes) -> list[str]:
    """The idioms that a file mentions, also in UTF-16 and in a comment."""
    data = data.replace(b"\0", b"")
    return sorted(
        idiom for idiom in _IDIOMS if idiom.encode() in data and re.search(rf"{idiom}\b".encode(), data)
    )


def rules(data: bytes) -> list[str]:
    """The names of the functions in a file that take an op and a gradient."""
    return [name.decode() for name in _RULE_IN_BYTES.findall(data)]


def is_worth_opening(data: bytes, tf1: bool) -> bool:
    """Whether a file may hold an idiom, or is one whose broken syntax a port should hear of."""
    marks = (b"import tensorflow", b"from tensorflow", b", tensorflow", b"\xff\xfe", b"\xfe\xff")
    if tf1 and any(word in data for word in (b"tensorflow", b"keras", b"tf.", b"tf1")):
        return True
    return bool(any(mark in data for mark in marks) or idioms(data) or _PRINT_STATEMENT.search(data))


def uses_tf1_names(code: str) -> bool:
    """Whether the code reads a name that plain `import tensorflow` no longer has, such as `tf.log`."""

    def is_found(text: str) -> bool:
        return any(
            module in stock_names.TF1_ONLY or f"{module}.{name}" in stock_names.TF1_ONLY
            for alias in {name or "tensorflow" for name in _TENSORFLOW_ALIAS.findall(text)}
            for module, name in re.findall(rf"{alias}(?<![\w.]{alias})\.(\w+)\.?(\w*)", text)
        )

    return is_found(code) and is_found(_NOT_CODE.sub("", code))


def graph_api(code: str) -> frozenset[str]:
    """Which of `placeholder`, `layers` and `contrib` the code takes from TensorFlow: they need `--tf1`."""

    def found(text: str) -> frozenset[str]:
        names = _GRAPH_API_IMPORT.findall(text)
        for alias in {"tensorflow", *_TENSORFLOW_OR_V1_ALIAS.findall(text)}:
            names += re.findall(rf"{alias}(?<![\w.]{alias})(?:\.compat\.v1)?\.{_GRAPH_API}", text)
        return frozenset(names)

    return found(_NOT_CODE.sub("", code)) if "tfgrad2.tf1" not in code and found(code) else frozenset()
