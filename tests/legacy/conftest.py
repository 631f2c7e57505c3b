import contextlib
import sys
import textwrap
from collections import namedtuple
from pathlib import Path

import pytest

from tfgrad2.cli import main

HERE = Path(__file__).parent
HEADER = """\
import numpy as np
import tensorflow as tf
import tfgrad2

v1 = tf.compat.v1
ported = tfgrad2.compat.gradient_override_map


def stock(op_type, function):
    label = function if isinstance(function, str) else "Label%d" % np.random.RandomState().randint(10**9)
    if label is not function:
        tf.RegisterGradient(label)(function)
    return v1.get_default_graph().gradient_override_map({op_type: label})


INPUT = [[-1.0, 2.0], [3.0, -4.0]]
"""
Done = namedtuple("Done", "status out err")


@contextlib.contextmanager
def forgetting(*folders):
    """Afterwards, forget the modules from `folders` and the gradient names that they registered."""
    from tfgrad2.overrides._tf import op_tables

    known, path = set(op_tables.gradient_names()), list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if module else "").startswith(tuple(map(str, folders))):
                del sys.modules[name]
        text = "".join(file.read_text("utf-8") for folder in folders for file in folder.rglob("*.py"))
        for name in set(op_tables.gradient_names()) - known:
            if f'"{name}"' in text or name.startswith(("Flip", "Clip_", "Power_", "table_gradient")):
                op_tables.unregister_gradient(name)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in the working folder, by default after `HEADER`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, code, header=HEADER):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(header + textwrap.dedent(code), encoding="utf-8")
        return name

    return write


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """Run `tfgrad2 ...` in this process, which saves importing TensorFlow again."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Each program takes its place.

    def command(*arguments):
        capfd.readouterr()
        folders = [
            tmp_path,
            *(argument for argument in arguments if isinstance(argument, Path) and argument.is_dir()),
        ]
        with forgetting(*folders):
            status = main([str(argument) for argument in arguments])
        return Done(status, *capfd.readouterr())

    return command
