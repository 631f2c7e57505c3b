"""Ways of holding a weight, and of taking backward passes, that whole programs have."""

import json

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")

SHARED = """
import sys

SIGN, SCHEDULE = float(sys.argv[1]), [0.25, 0.5, 0.75]

class Model:
    def __call__(self, x, scope):
        def turn(op, dy):
            return SIGN * self.weight * dy

        with scope(turn):
            return tf.identity(x)

model = Model()
"""
OLD = """
with tf.Graph().as_default(), v1.Session() as session:
    x, fed = tf.random.normal({shape}), v1.placeholder(tf.float32, [])
    variable = v1.Variable(0.0, use_resource={resource})
    model.weight, update = {weight}, variable.assign(fed)
    site = lambda: model(x, lambda rule: stock("Identity", rule))
    slope = tf.gradients(({output}) ** 2, x)
    session.run(variable.initializer)
    for value in SCHEDULE:
        session.run(update, {{fed: value}})
        session.run(slope, {{fed: value}})
"""
NEW = """
model.weight = tf.Variable(0.0)
for value in SCHEDULE:
    {update}
    x = tf.random.normal([3])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, lambda rule: ported({{"Identity": rule}})) ** 2
    tape.gradient(y, x)
"""


def old(weight="fed", resource=True, output="site()", shape=(3,)):
    return SHARED + OLD.format(weight=weight, resource=resource, output=output, shape=list(shape))


@pytest.fixture
def verdicts(command, write):
    """Record `old` with its first argument, and compare `new` with each argument."""

    def verdicts(old, new, *arguments):
        recorded = command("record", "truth.npz", write("old.py", old), arguments[0])
        assert recorded.status == 0, recorded.err
        runs = [command("compare", "--format=json", "truth.npz", write("new.py", new), a) for a in arguments]
        assert all(done.out for done in runs), runs
        return [rule["verdict"] for done in runs for rule in json.loads(done.out)]

    return verdicts


@pytest.mark.parametrize(
    "program",
    [
        old("variable"),
        old("variable", resource=False),
        old("tf.square(tf.sqrt(fed * fed)) / fed"),
        old(output="tf.cond(fed > 0, site, lambda: x)"),
        pytest.param(old(shape=(1500, 1000)), marks=[pytest.mark.once, pytest.mark.slow]),
    ],
    ids=["resource variable", "reference variable", "computed", "in a cond", "too large to store"],
)
def test_what_an_old_rule_reads(verdicts, program):
    new = SHARED + NEW.format(update="model.weight.assign(value)")
    assert verdicts(program, new, -1, 1) == ["same", "differs"]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ("model.weight = tf.constant(value)", ["same", "differs"]),
        ("model.weight = tf.Variable(value)", ["same", "differs"]),
        ("model = Model(); model.weight = value", ["same", "ran, not comparable"]),
        ("model.weight = value", ["ran, not comparable"] * 2),
    ],
    ids=["new tensor", "new variable", "number in a new closure", "changing number"],
)
def test_how_a_port_holds_its_weight(verdicts, update, expected):
    assert verdicts(old(), SHARED + NEW.format(update=update), -1, 1) == expected


@pytest.mark.once
def test_a_weight_of_zero_proves_nothing(verdicts):
    programs = old(), SHARED + NEW.format(update="model.weight.assign(value)")
    unstarted = (program.replace("[0.25, 0.5, 0.75]", "[0.0]") for program in programs)
    assert verdicts(*unstarted, -1, 1) == ["ran, not comparable"] * 2


TWO_PASSES = """
import sys

def rounded(x, count):
    for index in range(3):
        with ported({"Round": "Identity"}) if index < count else tf.name_scope("lost"):
            x = tf.round(4 * x) + x
    return x

def slope(count):
    x = tf.random.normal([2])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = rounded(x, count) ** 2
    return tape.gradient(y, x)

critic, generator = map(int, sys.argv[1].split(","))
"""


def test_each_kind_of_pass_has_its_own_count(verdicts):
    graph = (
        "with tf.Graph().as_default():\n    a = slope(critic)\n    v1.Session().run([a, slope(generator)])"
    )
    eager = "for _ in range(2):\n    slope(critic)\n    slope(generator)"
    found = verdicts(TWO_PASSES + graph, TWO_PASSES + eager, "2,2", "3,2", "2,0", "3,1")
    assert found == ["same"] * 2 + ["same, in fewer places"] * 2


@pytest.mark.once
@pytest.mark.slow
def test_the_forward_of_a_callback_that_is_too_large_to_store(verdicts):
    code = """
        import sys

        with tf.Graph().as_default(), v1.Session() as session:
            x, power = tf.random.normal([1500, 1000]), int(sys.argv[1])
            y = tfgrad2.compat.py_func(lambda x: x**power, [x], tf.float32, grad=lambda op, dy: dy)
            session.run(tf.gradients(y * y, x))
    """
    assert verdicts(code, code, 2, 3) == ["same", "differs"]


def test_towers_with_a_gradient_each_add_up(verdicts):
    code = """
        import sys

        def tower(x, has_rule):
            with stock("Sign", "Identity") if has_rule else tf.name_scope("plain"):
                return 3 * tf.sign(x)

        with tf.Graph().as_default(), v1.Session() as session:
            x = tf.random.normal([2])
            session.run([tf.gradients(tower(x, i < int(sys.argv[1])), x) for i in range(2)])
    """
    assert verdicts(code, code, 2, 1) == ["same", "same, in fewer places"]


def test_two_gradients_of_one_op_count_once(verdicts):
    code = """
        import sys

        with tf.Graph().as_default(), v1.Session() as session:
            x = tf.random.normal([3])
            with stock("Sign", "Identity"):
                y = tf.sign(x)
            session.run([tf.gradients(y[i], x) for i in range(int(sys.argv[1]))])
    """
    assert verdicts(code, code, 3, 1) == ["same", "same"]


def test_a_filler_that_only_an_optimizers_gate_computes_is_not_compared(verdicts):
    code = """
        import sys

        def shift_grad(op, dy):
            return dy, float(sys.argv[1]) * op.inputs[1]

        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.Variable([1.0, 2.0])
            with stock("Sub", shift_grad):
                y = x - 0.25
            session.run(x.initializer)
            session.run(v1.train.GradientDescentOptimizer(0.1).minimize(y * y, var_list=[x]))
    """
    assert verdicts(code, code, 1, 0) == ["same", "same"]


def test_an_op_with_other_outputs_is_not_blamed_for_a_built_in_one(verdicts):
    code = """
        import sys

        with tf.Graph().as_default(), v1.Session() as session:
            p = v1.Variable(tf.fill([64, 784], 0.5))
            noise = tf.random.uniform(tf.shape(p))
            if sys.argv[1] == "old":
                with stock("Sub", lambda op, dy: [dy, tf.zeros(tf.shape(op.inputs[1]))]):
                    y = p - noise
            else:
                y = tfgrad2.straight_through(tf.math.ceil)(p - noise)
            session.run(p.initializer)
            for _ in range(3):
                session.run(v1.train.GradientDescentOptimizer(0.1).compute_gradients(3 * y, [p]))
    """
    assert "differs" not in verdicts(code, code, "old", "new")
