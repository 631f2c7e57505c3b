"""`tfgrad2 run` starts and ends a program as `python` does."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TF

pytestmark = pytest.mark.once

#: Prints what a program can see of how it was started, and does so again at exit.
REPORT = """
    import atexit, os, pickle, sys

    class Own:
        pass

    def report():
        print(__name__, __package__, __spec__ and __spec__.name)
        print(type(__builtins__), type(__loader__), sys.argv, os.path.abspath(sys.path[0]), sys.path[1:])
        print(type(pickle.loads(pickle.dumps(Own()))))

    print(sorted(name for name in globals() if name.startswith("__")), os.path.abspath(__file__))
    report()
    atexit.register(report)
    unclosed = open("unclosed.txt", "a")
    unclosed.write("flushed ")
"""


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def tfgrad2_run(*arguments):
    return python("-m", "tfgrad2", "run", *arguments)


@pytest.mark.parametrize("program", ["sub/script.py", "-m sub.script", "-m sub", "sub"])
def test_a_program_sees_what_it_sees_under_python(write, tmp_path, program):
    write("sub/__init__.py", "import sys; print(sys.argv)", header="")
    write("sub/script.py", REPORT, header="")
    write("sub/__main__.py", REPORT, header="")
    expected = python(*program.split(), "--v1", "x")
    assert expected[0] == 0
    assert tfgrad2_run(*program.split(), "--v1", "x") == expected
    assert (tmp_path / "unclosed.txt").read_text() == "flushed flushed "


@pytest.mark.parametrize(
    "ending",
    [
        "1 / 0",
        "def (",
        "import absent",
        "raise SystemExit('no')",
        "raise KeyboardInterrupt",
        "raise BaseException",
    ],
)
def test_a_program_ends_as_under_python(write, tmp_path, ending):
    path = str(
        tmp_path / write("ends.py", f"import atexit; atexit.register(print, 'last')\n{ending}", header="")
    )
    assert tfgrad2_run(path) == python(path)


def test_the_traceback_of_a_module_starts_in_the_program(write):
    write("broken/__init__.py", "import absent", header="")
    status, _, error = tfgrad2_run("-m", "broken.main")
    assert (status, error.count("File "), error.splitlines()[-1][-24:]) == (1, 1, "No module named 'absent'")


@pytest.mark.parametrize(
    "program, message",
    [
        ("missing.py", "There is no script missing.py."),
        ("sub", "There is no script sub: it holds no __main__.py."),
        ("-m missing.x", "There is no module missing.x."),
        ("-m sub.missing", "There is no module sub.missing."),
        ("-m sub", "There is no module sub.__main__."),
        ("-m .sub", "There is no module .sub."),
    ],
)
def test_no_such_program(write, program, message):
    write("sub/__init__.py", "", header="")
    assert tfgrad2_run(*program.split()) == (2, "", f"tfgrad2 run: {message}\n")


@pytest.mark.slow
def test_the_program_is_patched_until_it_exits_and_gives_its_status(write):
    code = """
        import atexit, sys
        import tensorflow as tf
        import beside

        def slope():
            x = tf.constant(0.5)
            with tf.GradientTape() as tape, x.graph.gradient_override_map({"Round": "Identity"}):
                tape.watch(x)
                y = tf.round(x) + tf.log(x)
            print(float(tape.gradient(y, x)))

        tf.enable_eager_execution()
        slope()
        atexit.register(slope)
        unclosed = open("unclosed.txt", "w")
        unclosed.write("flushed")
        sys.exit(7)
    """
    write("src/beside.py", "", header="")
    status, out, error = tfgrad2_run("--v1", "__main__", write("src/main.py", code, header=""))
    assert (status, out, "Exception ignored" in error) == (7, "3.0\n3.0\n", False), error
    with open("unclosed.txt") as file:
        assert file.read() == "flushed"


@pytest.mark.skipif(TF < (2, 16), reason="Up to 2.15, tf.compat.v1.layers is there.")
@pytest.mark.parametrize(
    "line, is_advised",
    [
        ("tf.placeholder", True),
        ("v1.placeholder(tf.float32)", True),
        ("tf.layers", True),
        ("v1.layers.dense", True),
        ("v1.contrib", True),
        ("import tensorflow.contrib.slim", True),
        ("from tensorflow import contrib", True),
        ("tf.misspelt", False),
        ("1 / 0", False),
    ],
)
def test_a_failure_of_tf1_code_names_the_flag(write, command, line, is_advised):
    done = command("record", "truth.npz", write("old.py", line))
    assert (done.status, "add --tf1" in done.err) == (2, is_advised)


@pytest.mark.slow
@pytest.mark.skipif(TF < (2,), reason="TF 1.15 runs this program.")
def test_run_names_the_flag_after_the_traceback(write):
    status, _, error = tfgrad2_run(write("old.py", "import tensorflow as tf\ntf.Session", header=""))
    assert (status, "Traceback" in error, "add --tf1" in error.splitlines()[-1]) == (1, True, True)


def test_tf1_chooses_the_programs_own_modules_and_those_named():
    from tfgrad2._base import v1_imports

    def is_chosen(name, path):
        return v1_imports.is_chosen({"__name__": name, "__file__": path})

    with v1_imports.redirected(["lucid"], tf1=True):
        assert is_chosen("model", "/repo/model.py")
        assert is_chosen("lucid.misc", "/repo/venv/site-packages/lucid/misc.py")
        assert not is_chosen("hub", "/repo/venv/site-packages/hub.py")
        assert not is_chosen("generated", None)
    assert not is_chosen("model", "/repo/model.py")


def test_record_gives_the_real_line_of_a_scope_that_autograph_converted(write, command):
    code = """
        @tf.function
        def snap(x):
            # Neither this comment nor the next line is in the converted code.

            if x.shape.rank == 0:
                with v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
                    x = tf.round(x)
            return tf.gradients(x, x.op.inputs[0])

        with tf.Graph().as_default():
            v1.Session().run(snap(tf.constant(0.3)))
    """
    name = write("old.py", code, header="import tensorflow as tf; v1 = tf.compat.v1")
    assert "old.py:7)" in command("record", "truth.npz", name).err
