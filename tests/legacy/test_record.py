"""`record` and `compare` as commands: they leave the program alone, stop it, and refuse bad input."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.legacy.conftest import HERE
from tests.support import ROOT

FORMAT_1 = HERE / "fixtures/format_1.npz"
TRAINING = """
    import sys

    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.set_random_seed(1)
        w = v1.Variable([0.3, 1.6])
        with stock("Round", "Identity"):
            loss = tf.reduce_sum(tf.round(w) * tf.random.normal([2]))
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        later = tf.random.normal([])
        session.run(v1.global_variables_initializer())
        graph.finalize()
        for _ in range(int(sys.argv[1])):
            print("step", session.run([step, later])[1], later.name)
        print("end", session.run(w))
"""


def assert_one_line(done, *fragments):
    assert done.status == 2
    (line,) = [line for line in done.err.splitlines() if line.startswith("tfgrad2 ")]
    assert "Traceback" not in done.err
    for fragment in fragments:
        assert fragment in line


def test_the_numbers_of_the_program_stay(command, write, capfd, monkeypatch):
    script = write("train.py", TRAINING)
    monkeypatch.setattr(sys, "argv", [script, "3"])
    with open(script) as file:
        exec(file.read(), {})
    alone = capfd.readouterr().out
    assert command("record", "truth.npz", script, 3).out == alone
    done = command("compare", "--steps", 9, "truth.npz", script, 3)
    assert done.out.startswith(f"{alone}same: Round -> Identity (")


def test_nothing_runs_that_the_program_does_not_run(command, write):
    script = write(
        "adjoint.py",
        """
        def rule(op, dy):
            return 2 * dy, v1.py_func(lambda: print("unused gradient"), [], tf.float32)

        with tf.Graph().as_default(), v1.Session() as session:
            x, never_fed = v1.placeholder(tf.float32, [None]), v1.placeholder(tf.float32)
            with stock("PyFunc", rule):
                y = v1.py_func(lambda *_: print("forward"), [x, never_fed], tf.float32)
            print(session.run(tf.gradients(y, x, tf.constant([1.0, 2.0])))[0].tolist())
        """,
    )
    assert command("record", "truth.npz", script)[:2] == (0, "[2.0, 4.0]\n")
    assert "\nsame: PyFunc -> rule" in command("compare", "truth.npz", script).out


@pytest.mark.once
def test_a_port_that_reads_an_input_which_the_old_rule_did_not(command, write):
    code = """
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [2])
            with stock("Round", lambda op, dy: dy):
                session.run(tf.gradients(tf.round(x), x), {x: [0.5, 0.1]})
    """
    assert command("record", "truth.npz", write("old.py", code)).status == 0
    clipped = code.replace("dy: dy", "dy: dy * tf.cast(abs(op.inputs[0]) < 1, dy.dtype)")
    assert command("compare", "truth.npz", write("new.py", clipped)).out.startswith("differs")


def test_a_saved_graph_holds_no_callback(command, write):
    script = write("train.py", TRAINING + "        v1.train.export_meta_graph('model.meta')\n")
    assert command("record", "--steps", 5, "truth.npz", script, 1).status == 0
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.compat.v1.train.import_meta_graph("model.meta")
        assert "PyFunc" not in {op.type for op in graph.get_operations()}
        session.run(tf.compat.v1.global_variables_initializer())
        session.run("GradientDescent")


def test_steps_stop_a_session(command, write):
    done = command("record", "truth.npz", "--steps", 3, write("train.py", TRAINING), 10**9)
    assert (done.status, done.out.count("step"), done.out.count("end")) == (0, 3, 0)


@pytest.mark.parametrize("wrapped", ["step", "tf.function(step)"])
def test_steps_stop_a_tape_although_no_rule_runs(command, write, wrapped):
    code = f"""
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = x * x
            return tape.gradient(y, x)

        step = {wrapped}
        for _ in range(50):
            try:
                print("step", step(tf.constant(1.0)).numpy())
            except Exception:
                pass
    """
    done = command("compare", "--steps", 2, FORMAT_1, write("train.py", code))
    assert (done.status, done.out.count("step 2.0"), done.out.count("never ran")) == (1, 2, 18)


KERAS = """
    import sys

    def halved(op, dy):
        return dy / 2

    def activation(x):
        with stock("Relu", halved) if sys.argv[1] == "stock" else ported({"Relu": halved}):
            return tf.nn.relu(x)

    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input((3,)), layers.Dense(4, activation), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.random.randn(8, 3), np.random.randn(8, 1), epochs=5, verbose=0)
    raise AssertionError("--steps did not stop it")
"""


@pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")
def test_keras_fit(command, write):
    script = write("fit.py", KERAS)
    assert command("record", "--steps", 2, "truth.npz", script, "ported").status == 0
    done = command("compare", "--steps", 2, "--format=json", "truth.npz", script, "ported")
    assert [(rule["verdict"], rule["reach"]) for rule in json.loads(done.out)] == [("same", [1])]
    done = command("compare", "--steps", 2, "truth.npz", script, "stock")
    assert (done.status, done.out[:25]) == (1, "never ran: Relu -> halved")


@pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")
@pytest.mark.parametrize(("built", "word"), [("inside", "same"), ("before", "never ran")])
def test_a_model_that_lost_its_override(command, write, built, word):
    code = """
        import sys

        def halved(op, dy):
            return dy / 2

        def build():
            return tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(4, "relu")])

        def scope():
            return ported({"Relu": halved})

        if sys.argv[1] == "old":
            with tf.Graph().as_default(), v1.Session() as session, stock("Relu", halved):
                x = tf.constant(INPUT)
                sys.exit(session.run(tf.gradients(tf.nn.relu(x), x)) and None)
        model = build()
        with scope():
            model = build() if sys.argv[1] == "inside" else model
        with tf.GradientTape() as tape:
            y = model(tf.constant(INPUT))
        tape.gradient(y, model.trainable_variables)
    """
    assert command("record", "truth.npz", write("model.py", code), "old").status == 0
    assert command("compare", "truth.npz", "model.py", built).out.startswith(word)


@pytest.mark.once
def test_the_program_gets_its_arguments_and_json_stays_clean(command, write):
    code = (
        "import os, sys\nprint(__name__, sys.argv[1:])\nos.system('echo child')\nos.chdir('..')\nsys.exit()"
    )
    write("tools/__init__.py", "", header="")
    write("tools/show.py", code)
    done = command("compare", FORMAT_1, "--format", "json", "-m", "tools.show", "--steps", "-m", "--", "-h")
    assert "__main__ ['--steps', '-m', '--', '-h']\nchild" in done.err
    assert {rule["detail"] for rule in json.loads(done.out)} == {"the program took no gradient"}
    assert done.status == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("code", "fragment"),
    [
        ("raise ValueError('no\\ndata')", "raised ValueError: no data (at "),
        ("print 'old'", "raised SyntaxError"),
        ("raise SystemExit(3)", "exited with status 3"),
        ("tf.round(1.0)", "took no gradient"),
        ("with tf.Graph().as_default():\n    x = tf.ones([])\n    tf.gradients(x * x, x)", "no overridden"),
        (TRAINING.replace("int(sys.argv[1])", "0"), "no overridden gradient ran"),
    ],
    ids=["raises", "python 2", "exits", "no gradient", "no override", "built but not run"],
)
def test_a_failed_record_keeps_the_old_file(command, write, tmp_path, code, fragment):
    write("truth.npz", "old", header="")
    assert_one_line(command("record", "truth.npz", write("train.py", code)), fragment)
    assert (tmp_path / "truth.npz").read_text() == "old"


@pytest.mark.once
def test_with_gradient_ops_are_no_rules(command, write):
    code = "tfgrad2.testing.check_modes(tfgrad2.with_gradient(np.negative, lambda op, dy: -dy), [1.0])"
    assert_one_line(command("record", "truth.npz", write("train.py", code)), "no overridden")


@pytest.mark.once
@pytest.mark.parametrize("when", ["running", "writing"])
def test_an_interrupt_leaves_no_file(command, write, monkeypatch, when):
    def half(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez_compressed", half)
    script = write("train.py", TRAINING + "    raise KeyboardInterrupt" * (when == "running"))
    assert command("record", "truth.npz", script, 1).status == 130
    assert os.listdir() == [script]


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ("record train.py train.py", "Will not overwrite train.py"),
        ("record missing/truth.npz train.py", "Cannot write"),
        ("record truth.npz", "The program is missing"),
        ("record truth.npz other.py", "no script other.py"),
        ("record truth.npz train.ipynb", "is a notebook"),
        ("record truth.npz -m no_such_module", "no module no_such_module"),
        ("compare truth.npz train.py", "Cannot read truth.npz: No such file"),
        ("compare train.py train.py", "not a file of `tfgrad2 record`"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_runs(command, write, arguments, fragment):
    write("train.py", "print('ran')")
    write("train.ipynb", "{}", header="")
    done = command(*arguments.split())
    assert_one_line(done, fragment)
    assert not done.out


def changed(**changes):
    def save(path):
        with np.load(FORMAT_1, allow_pickle=False) as stored:
            np.savez_compressed(path, **{**stored, **changes})

    return save


def with_first_sample(**changes):
    def save(path):
        with np.load(FORMAT_1, allow_pickle=False) as stored:
            manifest = json.loads(stored["manifest"].tobytes())
        manifest["rules"][0]["samples"][0].update(changes)
        changed(manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8))(path)

    return save


@pytest.mark.once
@pytest.mark.parametrize(
    ("save", "fragment"),
    [
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-99]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: np.savez(path, weights=np.ones(3)), "damaged"),
        (changed(manifest=np.frombuffer(b'{"rules": [{}]}', np.uint8)), "damaged"),
        (changed(manifest=np.array([{}], object)), "damaged"),
        (with_first_sample(dys=[]), "damaged"),
        (with_first_sample(gradients={"0": {"dtype": "float32", "shape": [], "array": None}}), "damaged"),
        (with_first_sample(inputs=[{"dtype": "real", "shape": [], "array": None}]), "damaged"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes().replace(b"\n", b"\r\n")), "made as text"),
        (changed(version=3), "version 3, which is newer"),
        (lambda path: changed(more=np.zeros(2**25, np.uint8))(path), "more than the 32 MiB"),
    ],
    ids=["cut", "empty", "other", "manifest", "pickle", "dys", "gradient", "dtype", "text", "newer", "large"],
)
def test_bad_files(command, write, tmp_path, save, fragment):
    save(tmp_path / "truth.npz")
    assert_one_line(command("compare", "truth.npz", write("train.py", "")), fragment)


@pytest.mark.once
def test_the_file_is_as_documented(command, write):
    assert command("record", "truth.npz", write("train.py", TRAINING), 1).status == 0
    page = (ROOT / "migration_guide/proof.md").read_text("utf-8")
    with np.load("truth.npz", allow_pickle=False) as file:
        manifest = json.loads(file["manifest"].tobytes())
        (rule,) = manifest["rules"]
        (sample,) = rule["samples"]
        assert (file["version"], rule["op_type"], rule["name"]) == (2, "Round", "Identity")
        assert file[sample["outputs"][0]["array"]].tolist() == [0.0, 2.0]
        assert sample["gradients"] == {"0": sample["dys"][0]}
    assert [key for key in [*manifest, *rule, *sample, *sample["dys"][0]] if f"`{key}`" not in page] == []


def in_a_new_process(arguments):
    command = [sys.executable, "-m", "tfgrad2", *arguments.split()]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.once
def test_the_checks_of_tfgrad2_at_first_use_are_neither_rules_nor_steps(write):
    code = """
        v1.enable_eager_execution()
        negated = tfgrad2.with_gradient(np.negative, lambda op, dy: -dy)
        for _ in range(9):
            with ported({"Round": "Identity"}):
                print("step", tfgrad2.testing.run(lambda x: negated(tf.round(x)), 0.5, mode="eager"))
    """
    done = in_a_new_process(f"record --steps 2 truth.npz {write('train.py', code)}")
    assert (done.stdout.count("step"), "Recorded 1 rule " in done.stderr) == (2, True)


@pytest.mark.once
def test_an_unedited_session_program_in_a_process_of_its_own(write, tmp_path):
    """It sets a variable before it imports TensorFlow, and leaves a thread that never ends."""
    code = """
        import os, sys, threading
        assert "tensorflow" not in sys.modules
        import tensorflow as tf

        threading.Thread(target=threading.Event().wait).start()
        x = tf.placeholder(tf.float32)
        with x.graph.gradient_override_map({"Round": "Identity"}):
            gradient = tf.gradients(tf.round(x), x)
        with tf.Session() as session:
            while True:
                session.run(gradient, {x: 0.5})
    """
    arguments = f"record --v1 __main__ --no-eager --steps 2 truth.npz {write('train.py', code, header='')}"
    done = in_a_new_process(arguments)
    assert "Round -> Identity (train.py:8): 2 samples" in done.stderr
