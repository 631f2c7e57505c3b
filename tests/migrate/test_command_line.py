"""`check` and `migrate` as commands: output, exit status and the choice of files."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.migrate.samples import AFTER, BEFORE, ROOT
from tfgrad2.cli import sources
from tfgrad2.cli.porting import engine

pytestmark = pytest.mark.once

SWAP = 'from tensorflow.python.framework import ops\nops._gradient_registry._registry["Relu"] = 1\n'


def write(name, text=BEFORE):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_check_prints_file_line_column_code_and_whether_migrate_fixes_it(command):
    write("a.py"), write("pkg/b.py", SWAP), write("clean.py", AFTER)
    result = command("check", ".")
    first, second = result.out.splitlines()
    assert re.fullmatch(r"a\.py:5:10: TG001 A tape .* `tfgrad2 migrate` fixes this\.", first)
    assert re.fullmatch(r"pkg/b\.py:2:1: TG006 .* `tfgrad2 migrate` cannot fix this\.", second)
    assert result.err == "2 findings in 3 files; `tfgrad2 migrate` fixes 1.\n"
    assert result.status == 1


def test_exit_status(command):
    write("clean.py", AFTER), write("a.py")
    assert command("check", "clean.py").status == 0
    assert command("check", "a.py").status == 1
    result = command("check", "a.py", "missing.py")
    assert result.status == 2
    assert "missing.py:1:1: TG000 Cannot read: No such file" in result.out
    assert "a.py:5:10" in result.out


def test_json_format(command):
    write("a.py")
    (record,) = json.loads(command("check", "--format", "json", ".").out)
    assert "silently ignores" in record.pop("message")
    assert record == {"file": "a.py", "cell": None, "line": 5, "column": 10, "code": "TG001", "fixable": True}
    assert json.loads(command("check", "--format", "json", "--exclude", "a.py", ".").out) == []


def test_github_format_escapes_its_separators(command):
    write("a,b%.py")
    assert command("check", "--format=github", ".").out.startswith(
        "::error file=a%2Cb%25.py,line=5,col=10,title=TG001::TG001 A tape"
    )


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("vendor", ["src/a.py", "src/a_test.py", "vendored.py"]),
        ("./src/vendor/", ["src/a.py", "src/a_test.py", "vendored.py"]),
        ("*_test.py", ["src/a.py", "src/vendor/b.py", "vendored.py"]),
        ("src/*", ["vendored.py"]),
    ],
)
def test_exclude(command, pattern, left):
    paths = [write(name) for name in ("src/a.py", "src/a_test.py", "src/vendor/b.py", "vendored.py")]
    for arguments in (["."], paths):  # pre-commit names each file.
        assert re.findall(r"(?m)^[^:\n]+", command("check", "--exclude", pattern, *arguments).out) == left


def test_environments_and_hidden_folders_are_skipped_unless_named(command):
    write("any name/pyvenv.cfg", ""), write("any name/a.py"), write(".hidden/a.py"), write("notes.txt")
    write("conda/conda-meta/history", ""), write("conda/a.py"), write("lib/site-packages/a.py")
    assert command("check", ".").status == 0
    assert command("check", ".hidden").status == 1


def test_a_file_reached_twice_is_ported_once_and_links_stay_links(command):
    write("real/a.py")
    Path("b.py").symlink_to("real/a.py")
    Path("real/loop").symlink_to("..")
    assert "Changed 1 of 1 file:" in command("migrate", "--write", ".", "real/a.py").err
    assert Path("b.py").is_symlink()
    assert Path("real/a.py").read_text("utf-8") == AFTER


def test_migrate_writes_only_when_told_and_only_once(command):
    path = write("a.py")
    shown = command("migrate", ".")
    assert path.read_text("utf-8") == BEFORE
    assert shown.status == 0
    assert shown.err.startswith("Would change 1 of 1 file (add --write to do so): 1 fixed")

    written = command("migrate", "--write", ".")
    assert (written.out, written.status, path.read_text("utf-8")) == (shown.out, 0, AFTER)

    stamp = path.stat()
    again = command("migrate", "--write", ".")
    assert (again.out, again.status, path.stat().st_ino) == ("", 0, stamp.st_ino)


def test_what_is_left_is_reported_at_its_line_on_disk(command):
    path = write(
        "a.py", "import tensorflow as tf\ntf.py_func(f, [], [])\nif x:\n    ops._gradient_registry.clear()\n"
    )
    shown = command("migrate", ".")
    assert (shown.status, shown.err[:17]) == (1, "a.py:4:5: TG006 T")
    written = command("migrate", "--write", ".")
    assert (written.status, written.err[:17]) == (1, "a.py:5:5: TG006 T")
    assert "_gradient_registry" in path.read_text().splitlines()[4]
    assert "1 fixed, 0 notes to read, 1 left to port by hand.\n" in written.err


def test_a_change_of_behaviour_is_reported_but_leaves_the_status_clean(command):
    write("a.py", BEFORE.replace("tf.get_default_graph()", "x.graph"))
    result = command("migrate", "--write", ".")
    assert result.status == 0
    assert re.match(r"a\.py:5:\d+: TG101 Possible change of behaviour", result.err)


@pytest.mark.parametrize(
    "user",
    [
        "from shared import G",
        "from lib import (\n    other,\n    shared,\n)\nshared.G",
        "from facade import G",
    ],
)
def test_a_cached_graph_stays_while_another_file_imports_it(command, user):
    text = "import tensorflow as tf\nG = tf.get_default_graph()\ndef f(m): G.gradient_override_map(m)\n"
    shared, private = write("shared.py", text), write("private.py", text)
    write("sub/user.py", user), write("facade/__init__.py", "from shared import *")
    command("migrate", "--write", ".")
    assert "G = tf.compat.v1.get_default_graph()" in shared.read_text()
    assert "G" not in private.read_text()


RULE = "import tensorflow as tf\ndef by_row(op, dy):\n    return tf.where(tf.norm(dy, axis=1) > 1, dy, -dy)\n"


@pytest.mark.parametrize(
    ("user", "is_ported"),
    [
        ("from lib import by_row\nhelpers.gradient_override_map({'Relu': by_row})", True),
        ("from lib import by_row\ntfgrad2.override_gradients({'Relu': by_row})", False),
        ("from other import by_row\nhelpers.gradient_override_map({'Relu': by_row})", False),
    ],
)
def test_a_rule_is_read_if_another_file_hands_it_to_an_idiom(command, user, is_ported):
    rule = write("lib/rules.py", RULE)
    write("lib/__init__.py", "from .rules import *"), write("train.py", "import helpers\n" + user)
    assert command("check", ".").status == is_ported
    command("migrate", "--write", ".")
    assert rule.read_text() == (RULE.replace("tf.where", "tf.compat.v1.where") if is_ported else RULE)


def test_a_file_is_read_with_the_rest_of_its_repository_whichever_files_are_named(command):
    Path(".git").mkdir()
    write("lib/rules.py", RULE)
    write("models/net.py", "from lib.rules import by_row\nhelpers.gradient_override_map({'Relu': by_row})")
    assert "TG010" in command("check", "lib/rules.py").out
    text = "import tensorflow as tf\nG = tf.get_default_graph()\ndef f(m): G.gradient_override_map(m)\n"
    shared = write("lib/shared.py", text)
    write("models/user.py", "from lib.shared import G")
    command("migrate", "--write", shared)
    assert "G = tf.compat.v1.get_default_graph()" in shared.read_text()


def steps(result):
    return result.err.partition("Next steps:\n")[2].splitlines()


def test_migrate_ends_with_the_next_steps(command):
    write("my src/a.py")
    record, upgrade, require, compare = steps(command("migrate", "my src"))
    assert record.endswith("tfgrad2 record --steps 5 truth.npz SCRIPT")
    assert upgrade.endswith("tf_upgrade_v2 --intree 'my src' --outtree 'my src_v2'")
    assert require.startswith("  3. Add tfgrad2 to the project's requirements")
    assert compare.endswith("tfgrad2 compare --steps 5 truth.npz SCRIPT")
    upgrade, *others = steps(command("migrate", "--write", "my src/a.py"))
    assert upgrade.endswith("--infile 'my src/a.py' --outfile 'my src/a_v2.py'")
    assert len(others) == 2
    assert steps(command("migrate", "--write", "my src")) == []


def test_steps_that_do_not_apply_are_left_out(command):
    upgraded = BEFORE.replace("tf.get_default", "tf.compat.v1.get_default") + '"tf.log"  # tf.Session\n'
    write("src/a.py", upgraded), write("requirements.txt", "tfgrad2\n")
    assert [step.split(":")[0] for step in steps(command("migrate", "--write", "src"))] == [
        "  1. Prove the port"
    ]
    write("src/data.py", "import tensorflow as tf\ntf.compat.v1.py_func(f, [], [])\n")
    assert steps(command("migrate", "src")) == []
    write("src/train.py", "import os, tensorflow as flow\nflow.train.Saver()\n")
    assert [step.split()[-5] for step in steps(command("migrate", "src"))] == ["tf_upgrade_v2"]


@pytest.mark.parametrize("can_start", [True, False])
def test_many_files_give_the_same_result_on_several_cores(command, monkeypatch, can_start):
    if "tensorflow" in sys.modules:
        pytest.skip("a process that holds TensorFlow cannot be forked; `nox -s cli` runs this")

    def start(*arguments, **options):
        started.append(arguments)
        if not can_start:
            raise OSError("no semaphores")
        return pool(*arguments, **options)

    for number in range(20):
        write(f"m{number:02}.py", [BEFORE, SWAP, "print 'a'\n", BEFORE + "("][number % 4])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    alone = command("migrate", ".")
    started, pool = [], sources.futures.ProcessPoolExecutor
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(sources.futures, "ProcessPoolExecutor", start)
    assert command("migrate", ".") == alone
    assert started == [(2,)]


def test_most_files_are_never_parsed(command, monkeypatch):
    write("plain.py", "import numpy\n"), write("model.py", "import tensorflow as tf\ntf.py_function\n")
    monkeypatch.delattr(engine, "check")
    assert command("check", ".").status == 0


def test_without_the_extra_it_says_how_to_install_it(command, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = command("check", ".")
    assert result.status == 2
    assert "pip install libcst" in result.err


def test_neither_command_imports_tensorflow_or_runs_the_code(tmp_path):
    (tmp_path / "a.py").write_text(BEFORE + "open('ran', 'w')\n", "utf-8")
    code = """
        import runpy, sys
        for sys.argv[1:], status in ((["check", "--tf1", "."], 1), (["migrate", "--write", "--tf1", "."], 0)):
            try:
                runpy.run_module("tfgrad2", run_name="__main__")
            except SystemExit as stop:
                assert stop.code == status
        assert not {"tensorflow", "numpy"} & set(sys.modules)
    """
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, env=environment
    )
    assert b"TG001" in output
    assert os.listdir(tmp_path) == ["a.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    import fcntl
    import struct
    import termios

    (tmp_path / "a.py").write_text("x = 1\n")
    reader, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    subprocess.run(
        [sys.executable, "-m", "tfgrad2", "check", tmp_path], cwd=ROOT, stderr=terminal, check=True
    )
    assert b"0/1" in os.read(reader, 4096)
    os.close(reader), os.close(terminal)


def test_the_pre_commit_hook_runs_check(command):
    entry = re.search(r"entry: tfgrad2 (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text())[1]
    assert command(*entry.split(), write("a.py")).status == 1


def test_a_process_that_holds_tensorflow_is_not_forked(command, monkeypatch):
    for index in range(40):
        write(f"file_{index}.py", "x = 1\n")
    monkeypatch.setitem(sys.modules, "tensorflow", sys.modules.get("tensorflow"))
    monkeypatch.setattr(sources.os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(sources.futures, "ProcessPoolExecutor", lambda *_, **__: pytest.fail("it forked"))
    assert command("check", ".").status == 0
