"""What `run`, `record` and `compare` share: their arguments, and running a program in this process."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
import types
from pathlib import Path
from typing import Any, Callable

from tfgrad2._base import tf1_names, v1_imports

PROGRAM = "(SCRIPT | -m MODULE) [ARGS ...]"
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
#: How TensorFlow 2 words the failures of a program on sessions, `tf.layers` or `tf.contrib`.
_TF1_FAILURES = re.compile(
    r"tf\.placeholder\(\) is not compatible with eager|tf\.gradients is not supported when eager"
    r"|The Session graph is empty|is not available with Keras 3"
    r"|No module named 'tensorflow[\w.]*\.(contrib|layers)'"
    r"|cannot import name '(contrib|layers|placeholder)' from 'tensorflow"
)
_MISSING_NAME = re.compile(r"module 'tensorflow[\w.]*' has no attribute '(\w+)'")


class CommandError(Exception):
    """A command cannot do its work. The message is one line for the user."""


def add_parser(
    commands: Any, name: str, purpose: str, status: str, add_options: Callable[[Any], None], file: str = ""
) -> argparse.ArgumentParser:
    """A command that ends with a program. With `file`, its help text, a FILE comes before the program."""
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("-m", action="store_true", dest="is_module", help="the program is a module")
    options.add_argument(
        "--tf1",
        action="store_true",
        help="run unedited TF1 code: patched, in graph mode, and with tfgrad2.tf1 as tensorflow for every "
        "module that is not an installed package, and for those named by --v1",
    )
    options.add_argument(
        "--v1",
        action="append",
        default=[],
        type=_module_name,
        metavar="NAME",
        help="give this module or package tensorflow.compat.v1 as tensorflow; __main__ is the script; "
        "may be repeated",
    )
    options.add_argument(
        "--no-eager", action="store_true", help="disable TF2 behaviour, for a program on sessions"
    )
    add_options(options)
    usage = " ".join(filter(None, ["%(prog)s [OPTIONS]", file and "FILE", PROGRAM]))
    common: Any = {"usage": usage, "description": f"{purpose}.", "epilog": status, "parents": [options]}
    parser = commands.add_parser(name, help=purpose, allow_abbrev=False, **common)
    # argparse leaves the options that follow FILE in the remainder, for this one to read.
    after_file = argparse.ArgumentParser(prog=parser.prog, allow_abbrev=False, **common)
    if file:
        parser.add_argument("file", type=Path, metavar="FILE", help=file)
    for each in (parser, after_file):
        each.add_argument("program", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    parser.set_defaults(after_file=after_file)
    return parser


def _module_name(text: str) -> str:
    if not v1_imports.is_module_name(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no module name; the script's is __main__")
    return text


def set_up(options: argparse.Namespace, undo: contextlib.ExitStack) -> None:
    """Finish parsing the command line, and give this process the program's arguments, path and imports."""
    parser = options.after_file
    parser.parse_args(options.program, options)
    if options.program[:1] == ["--"]:
        del options.program[0]
    if not options.program:
        raise CommandError(f"The program is missing. Usage: {parser.usage % vars(parser)}")
    name = options.program[0]
    undo.callback(vars(sys).update, argv=sys.argv, path=sys.path)
    sys.argv = list(options.program)
    if not options.is_module and not os.path.exists(name):
        raise CommandError(f"There is no script {name}.")
    if name.endswith(".ipynb"):
        raise CommandError(f"{name} is a notebook. Export its code to a script, and remove the magics.")
    sys.path = _path_of_the_program(name, options.is_module)
    undo.enter_context(v1_imports.redirected(options.v1, options.tf1))
    if options.tf1:
        v1_imports.ask_for_keras_2()
        with_tensorflow(lambda: importlib.import_module(v1_imports.TF1), undo)
    if options.no_eager:
        with_tensorflow(lambda: sys.modules["tensorflow"].compat.v1.disable_v2_behavior(), undo)


def _path_of_the_program(name: str, is_module: bool) -> list[str]:
    """`sys.path` with the program's entry in the place of this command's. `-I` and `-P` add neither."""
    is_safe = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    rest = sys.path if is_safe else sys.path[1:]
    if not is_module and _is_application(name):
        return [os.path.abspath(name), *rest]
    own = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    return list(rest) if is_safe else [own, *rest]


def _is_application(name: str) -> bool:
    """Whether this is a folder or a zip file, of which Python runs the module `__main__`."""
    return pkgutil.get_importer(os.path.abspath(name)) is not None


def patch(undo: contextlib.ExitStack) -> None:
    """Put the program under `compat.patch`."""

    def apply() -> None:
        from tfgrad2 import compat

        undo.enter_context(compat.patch())

    with_tensorflow(apply, undo)


def execute(options: argparse.Namespace) -> None:
    """Run the program as Python would. Unlike `runpy`, this leaves `__main__` in place until Python exits."""
    name = options.program[0]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if options.is_module or _is_application(name):
        spec = _module_spec(name) if options.is_module else _application_spec(name)
        code = spec.loader.get_code(spec.name)
        vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
        vars(main).update(__package__=spec.parent, __spec__=spec)
    else:
        path = os.path.abspath(name)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, vars(main))


def _module_spec(name: str) -> Any:
    """What `python -m` runs. Finding it imports the packages above it, which see "-m" as `sys.argv[0]`."""
    sys.argv[0] = "-m"
    try:
        spec: Any = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if error.name not in tf1_names.prefixes(name):  # An import in the program's own code failed.
            raise
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _module_spec(f"{name}.__main__")
    if spec is None or spec.loader.get_code(name) is None:
        raise CommandError(f"There is no module {name}.")
    sys.argv[0] = spec.origin
    return spec


def _application_spec(name: str) -> Any:
    spec = importlib.machinery.PathFinder.find_spec("__main__", [os.path.abspath(name)])
    if spec is None:
        raise CommandError(f"There is no script {name}: it holds no __main__.py.")
    return spec


def advice(error: BaseException, options: argparse.Namespace) -> str | None:
    """A sentence that names `--tf1`, for an error of the program that the flag is likely to cure."""
    tf = sys.modules.get("tensorflow")
    if options.tf1 or tf is None or hasattr(tf, "placeholder"):
        return None
    missing = _MISSING_NAME.search(str(error))
    is_tf1_name = missing is not None and (missing[1] == "contrib" or missing[1] in dir(tf.compat.v1))
    if not (is_tf1_name or _TF1_FAILURES.search(str(error))):
        return None
    return "This is TF1 code: add --tf1 to run it unedited, or port it with `tfgrad2 migrate --write --tf1`."


def with_tensorflow(action: Callable[[], object], undo: contextlib.ExitStack) -> None:
    """Call `action` as soon as TensorFlow is imported, after the actions that were given earlier.

    The program does the importing, so that the environment variables which it sets first count.
    """
    if "tensorflow" in sys.modules:
        action()
        return
    if not isinstance(sys.meta_path[0], _ImportWatch):
        watch = _ImportWatch()
        sys.meta_path.insert(0, watch)
        undo.callback(watch.close)
    sys.meta_path[0].actions.append(action)  # type: ignore[attr-defined]


class _ImportWatch:
    """Calls its actions once TensorFlow is imported, and with it any Keras that was importing it."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], object]] = []
        self._unfinished = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _FRAMEWORKS:
            return None
        specs = (f.find_spec(name, path) for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        self._unfinished += 1
        try:
            execute(module)
        finally:
            self._unfinished -= 1
        if not self._unfinished and "tensorflow" in sys.modules and self in sys.meta_path:
            self.close()
            for action in self.actions:
                action()

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
