"""What `compare` says of right and wrong ports. Data, weights and `dy` are drawn anew in each run."""

import json
import shutil

import pytest

from tests.legacy.conftest import HERE
from tests.support import TF
from tfgrad2.cli import main

DRIVE, PROGRAMS = HERE / "drive.py", HERE / "programs"
NAMES = list(json.loads((HERE / "expected.json").read_text()))
#: Written on TF 1.15.5 by `tfgrad2 record FILE drive.py programs graph NAMES`. Never write it again.
FORMAT_1 = HERE / "fixtures/format_1.npz"

pytestmark = pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")


def verdicts(done):
    return [rule["verdict"] for rule in json.loads(done.out)]


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated") / "programs"
    shutil.copytree(PROGRAMS, folder)
    assert main(["migrate", "--write", str(folder)]) == 0
    return folder


@pytest.mark.slow
def test_the_ports_match_the_stored_record_of_tf1(command, migrated, mode):
    done = command("compare", "--format", "json", FORMAT_1, DRIVE, migrated, mode, *NAMES)
    assert (done.status, verdicts(done)) == (0, ["same"] * 18)


@pytest.mark.once
def test_unedited_programs_match_it_under_the_patch(command):
    v1 = [part for name in NAMES for part in ("--v1", name)]
    done = command("compare", FORMAT_1, "--patch", *v1, DRIVE, PROGRAMS, "eager", *NAMES)
    assert done.status == 0
    assert [line.partition(":")[0] for line in done.out.splitlines()] == ["same"] * 18


@pytest.fixture
def prove(command, write, tmp_path):
    """Record `old` in a graph, and compare `new`. Each defines `f(x)`, after the code that they share."""

    def prove(old, new, shared="", mode="eager", options=()):
        for folder, code in (("old", old), ("new", new)):
            write(f"{folder}/model.py", shared)
            with (tmp_path / folder / "model.py").open("a") as file:
                file.write(f"\n\ndef f(x):\n    {code}\n")
        recorded = command("record", "truth.npz", DRIVE, tmp_path / "old", "graph", "model")
        assert recorded.status == 0, recorded.err
        done = command(
            "compare", "--format=json", *options, "truth.npz", DRIVE, tmp_path / "new", mode, "model"
        )
        assert done.status in (0, 1), done.err
        rules = json.loads(done.out)
        assert done.status == any(rule["verdict"] in ("differs", "never ran") for rule in rules)
        return [f"{rule['verdict']}: {rule['detail']}" for rule in rules]

    return prove


def assert_said(lines, *starts):
    assert [line[: len(start)] for line, start in zip(lines, starts)] == list(starts), lines
    assert len(lines) == len(starts)


ROUNDED = 'with stock("Round", "Identity"): return tf.round(x) * x'


def test_a_tape_that_ignores_the_map(prove, mode):
    (line,) = prove(ROUNDED, ROUNDED, mode=mode)
    if mode in ("graph", "tape_over_function"):
        assert line.startswith("same")
    else:
        assert line.startswith("never ran")
        assert "A tape ignores that map" in line


def test_a_map_that_is_ignored_in_one_of_two_places(prove):
    shared = """
        def first(x):
            with v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
                return tf.round(x)
    """
    new = 'with ported({"Round": "Identity"}): y = tf.round(x)\n    return first(y) + y'
    old = new.replace('ported({"Round": "Identity"})', 'stock("Round", "Identity")')
    assert_said(prove(old, new, shared), "never ran: no gradient used the gradient_override_map")


def test_a_rule_that_is_built_but_never_runs(prove, mode):
    new = 'with ported({"Round": "Identity"}): y = tf.round(x)\n    return tf.stop_gradient(y) * x'
    assert_said(prove(ROUNDED, new, mode=mode), "never ran")


def test_a_changed_where(prove, mode):
    shared = """
        def rule(op, dy):
            return WHERE[0](tf.reduce_sum(op.inputs[0], 1) * [1.0, -1.0] > [0.0, 9.0], dy, 0 * dy)

        WHERE = [v1.where]
    """
    old = 'with stock("Tanh", rule): return tf.tanh(x)'
    new = 'WHERE[0] = tf.compat.v2.where\n    with ported({"Tanh": rule}): return tf.tanh(x)'
    (line,) = prove(old, new, shared, mode)
    assert line.startswith("differs: for input 0 = [[")
    assert "the gradient of input 0 was [[" in line
    assert "model.py:" in line


CUBE = """
    def cube(x):
        return x**3

    def slope(x, dy):
        return np.float32(FACTOR[0] * x**2 * dy)

    def cube_grad(op, dy):
        return tfgrad2.compat.py_func(slope, [op.inputs[0], dy], tf.float32)

    FACTOR = [3.0]
"""
OLD_CUBE = 'with stock("PyFunc", cube_grad): return v1.py_func(cube, [x], tf.float32)'


@pytest.mark.parametrize(("factor", "word"), [(3.0, "same"), (3.001, "differs")])
@pytest.mark.slow
def test_a_slip_in_a_numpy_gradient(prove, mode, factor, word):
    new = f"FACTOR[0] = {factor}\n    return tfgrad2.compat.py_func(cube, [x], tf.float32, grad=cube_grad)"
    assert_said(prove(OLD_CUBE, new, CUBE, mode), word)


@pytest.mark.parametrize(("factor", "word"), [(3, "same"), (2, "differs")])
@pytest.mark.slow
def test_a_port_by_hand_to_with_gradient(prove, mode, factor, word):
    new = f"return tfgrad2.with_gradient(cube, lambda op, dy: {factor} * op.inputs[0] ** 2 * dy)(x)"
    assert_said(prove(OLD_CUBE, new, CUBE, mode), word)


FLIPPED = 'with stock("Identity", lambda op, dy: -0.5 * dy): return tf.identity(x)'
# With only four elements, a random dy often hides the difference between this rule and deconvnet.
GUIDED = (
    'with stock("Relu", lambda op, dy: tf.nn.relu(dy) * tf.cast(op.inputs[0] > 0, dy.dtype)): '
    "return tf.nn.relu(tf.tile(x, [16, 1]))"
)


@pytest.mark.once
@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        (FLIPPED, "return tfgrad2.reverse_gradient(x, 0.5)", "same"),
        (FLIPPED, "return tfgrad2.reverse_gradient(x)", "differs"),
        (ROUNDED, "return tfgrad2.straight_through(tf.round)(x)", "same"),
        (ROUNDED, "return tfgrad2.straight_through(tf.sign)(x)", "never ran"),
        (GUIDED, "with tfgrad2.guided_backprop(): return tf.nn.relu(tf.tile(x, [16, 1]))", "same"),
        (GUIDED, "with tfgrad2.deconvnet(): return tf.nn.relu(tf.tile(x, [16, 1]))", "never ran"),
    ],
    ids=["reversed", "other scale", "rounded", "other op", "guided", "other rule"],
)
def test_a_port_by_hand_to_a_recipe(prove, old, new, word):
    assert_said(prove(old, new), word)


@pytest.mark.once
@pytest.mark.parametrize(
    ("second", "word"), [("lambda op, dy: 2 * dy", "same"), ("lambda op, dy: 3 * dy", "differs")]
)
def test_one_lambda_does_not_vouch_for_another(prove, second, word):
    old = 'with stock("Tanh", lambda op, dy: 2 * dy): x = tf.tanh(x)\n    '
    new = 'with ported({"Tanh": lambda op, dy: 2 * dy}): x = tf.tanh(x)\n    '
    lines = prove(2 * old + "return x", new + f'with ported({{"Tanh": {second}}}): return tf.tanh(x)')
    assert sorted(line.partition(":")[0] for line in lines) == sorted(["same", word])


@pytest.mark.once
@pytest.mark.parametrize(
    ("scales", "word"),
    [("2.0, 1.0", "same"), ("1.0, 1.0", "differs"), ("1.0, 2.0, 3.0", "ran, not comparable")],
)
def test_closures_of_one_function(prove, scales, word):
    shared = """
        def scaled(x, scales, scope):
            for scale in scales:
                with scope("Tanh", lambda op, dy, scale=scale: scale * dy):
                    x = tf.tanh(x)
            return x
    """
    new = f"return scaled(x, [{scales}], lambda key, rule: ported({{key: rule}}))"
    assert_said(prove("return scaled(x, [1.0, 2.0], stock)", new, shared), word)


NOT_COMPARABLE = {
    "tensor": ("t = x * x", "t * dy", "it read [["),
    "noise": ("pass", "dy + tf.random.normal([2, 2], seed=1)", "it draws random numbers"),
    "random array": ("a = np.float32(np.random.RandomState().randn(2))", "A[0] * dy", "it reads arrays"),
    "random number": ("a = np.random.RandomState().rand()", "A[0] * dy", "it reads arrays"),
    "named state": (
        "a = {'n': 0}",
        "dy * tfgrad2.compat.py_func(lambda: a.update(n=a['n'] + 1) or np.float32(a['n']), [], tf.float32)",
        "it reads `n`, which changed as the program ran",
    ),
    "state": (
        "a = [1.0]",
        "dy * tfgrad2.compat.py_func(lambda: np.float32(a.append(0) or len(a)), [], tf.float32)",
        "it is random, or reads Python state",
    ),
}


@pytest.mark.once
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", NOT_COMPARABLE)
def test_a_right_port_of_a_rule_that_reads_more_than_its_op(prove, mode, case):
    setup, gradient, reason = NOT_COMPARABLE[case]
    start = f"{setup}\n    A.append(locals().get('a'))\n    rule = lambda op, dy: {gradient}\n    "
    old, new = (
        f"{start}with {s}: return tf.tanh(x)" for s in ('stock("Tanh", rule)', 'ported({"Tanh": rule})')
    )
    assert_said(prove(old, new, "A = []", mode), f"ran, not comparable: {reason}")


@pytest.mark.once
def test_a_rule_that_is_right_only_after_the_program_has_ended(prove):
    rule = "lambda op, dy: (SCALES.pop() if SCALES else -0.5) * dy"
    new = f'with ported({{"Identity": {rule}}}): return tf.identity(x)'
    assert_said(prove(FLIPPED, new, "SCALES = [9.0, 9.0]"), "ran, not comparable: in the port, it is random")


def test_a_port_whose_rule_reads_a_variable(prove):
    new = 'with ported({"Identity": lambda op, dy: -SCALE * dy}): return tf.identity(x)'
    shared = "SCALE = tf.Variable(0.5) if tf.executing_eagerly() else None"
    assert_said(prove(FLIPPED, new, shared), "same")


@pytest.mark.once
@pytest.mark.parametrize(("rule", "word"), [("StopGradient", "same"), ("Identity", "never ran")])
def test_a_rule_that_stops_the_gradient(prove, rule, word):
    new = f'with ported({{"Tanh": "{rule}"}}): return tf.tanh(x) + x'
    assert_said(prove('with stock("Tanh", "StopGradient"): return tf.tanh(x) + x', new), word)


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize(("factor", "word"), [(3, "same"), (4, "differs")])
def test_other_dtypes(prove, dtype, factor, word):
    body = f": y = tf.identity(tf.cast(x, tf.{dtype}))\n    return tf.cast(y, tf.float32)"
    old = 'with stock("Identity", lambda op, dy: dy + dy + dy)' + body
    new = f'with ported({{"Identity": lambda op, dy: {"+".join(["dy"] * factor)}}})' + body
    assert_said(prove(old, new), word)


def test_sparse_gradients_and_strings(prove, mode):
    shared = """
        def rule(op, dy):
            return tf.cast(tf.strings.length(op.inputs[1]), tf.float32) * tf.convert_to_tensor(dy), None

        def looked_up(x):
            y = tfgrad2.compat.py_func(lambda x, text: x, [x, "caf\\xe9"], tf.float32)
            y.set_shape(x.shape)
            return tf.gather(y, [1, 1])
    """
    old, new = (
        f"with {s}: return looked_up(x)" for s in ('stock("PyFunc", rule)', 'ported({"PyFunc": rule})')
    )
    assert_said(prove(old, new, shared, mode), "same")


@pytest.mark.once
@pytest.mark.parametrize(("factor", "word"), [(2, "same"), (3, "differs")])
def test_large_tensors_are_cropped(prove, tmp_path, factor, word):
    body = ": return tf.tanh(x[0, 0] * tf.random.normal([1500, 1000]))"
    new = f'with ported({{"Tanh": lambda op, dy: {factor} * dy * op.outputs[0]}})' + body
    assert_said(prove('with stock("Tanh", lambda op, dy: 2 * dy * op.outputs[0])' + body, new), word)
    assert (tmp_path / "truth.npz").stat().st_size < 4 * 2**20


@pytest.mark.skipif(TF < (2, 4), reason="jit_compile needs XLA, and a Jacobian a fallback for callbacks")
def test_a_port_that_is_compiled(prove):
    shared = f"""
        def rounded(x):
            with ported({{"Round": "Identity"}}):
                return tf.round(x)

        compiled = tf.function(rounded, {"jit_compile" if TF >= (2, 5) else "experimental_compile"}=True)
    """
    assert_said(prove(ROUNDED, "return compiled(x)", shared), "same")


@pytest.mark.once
@pytest.mark.parametrize(
    ("gradient", "status", "tally"),
    [("2 * dy", 0, "1 same"), ("dy * tf.random.normal([2, 2])", 1, "1 ran, not comparable")],
)
def test_strict_passes_only_a_plain_same(command, write, tmp_path, gradient, status, tally):
    write("model.py", f'def f(x):\n    with stock("Tanh", lambda op, dy: {gradient}): return tf.tanh(x)')
    program = ("truth.npz", DRIVE, tmp_path, "graph", "model")
    assert command("record", *program).status == 0
    assert command("compare", *program).status == 0
    done = command("compare", "--strict", *program)
    assert (done.status, done.err.splitlines()[-1]) == (status, f"1 rule: {tally}.")
