"""Where a scope ends: tasks, generators and interrupts. And when two rules are one."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import OWN, TRIPLED, X, gradient, relu, traced, triple, tripling, under
from tests.overrides.test_scope import is_patched
from tests.support import raises, run_python
from tfgrad2 import compat


def now():
    return gradient(relu)


def scaling(factor):
    return tfgrad2.override_gradients({"Relu": lambda op, dy: factor * op.default_gradient(dy)})


class TestTasks:
    def test_each_task_has_its_own_scopes(self):
        async def task(scope, turns):
            with scope:
                for _ in range(turns):
                    await asyncio.sleep(0)
                return now()[1]

        async def main():
            shared = tripling()
            scopes = shared, scaling(5.0), contextlib.nullcontext(), shared
            return await asyncio.gather(*map(task, scopes, [1, 3, 2, 4]))

        assert asyncio.run(main()) == [3.0, 5.0, 1.0, 3.0]
        assert not is_patched()

    def test_new_task_is_outside_but_a_scope_around_the_loop_covers_all(self):
        async def child():
            return now()[1]

        async def main():
            with scaling(5.0):
                return await asyncio.ensure_future(child()), await child()

        assert asyncio.run(main()) == (1.0, 5.0)
        with tripling():
            assert asyncio.run(main()) == (3.0, 5.0)

    def test_decorated_coroutine(self):
        @tripling()
        async def scoped():
            await asyncio.sleep(0)
            return now()

        assert inspect.iscoroutinefunction(scoped)
        assert asyncio.run(scoped()) == TRIPLED
        by_hand = scoped()
        by_hand.send(None)
        assert now() == OWN
        by_hand.close()

    def test_decorated_async_generator(self):
        @tripling()
        async def scoped():
            for _ in range(2):
                await asyncio.sleep(0)
                yield now()

        async def main():
            return [(inside, now()) async for inside in scoped()]

        assert asyncio.run(main()) == [(TRIPLED, OWN)] * 2


class TestGenerators:
    def test_decorated_generator_leaves_at_each_yield(self):
        @tripling()
        def scoped():
            sent = yield now()[1]
            with scaling(sent):
                try:
                    yield now()[1]
                except KeyError:
                    yield now()[1]
            return now()[1]

        generator = scoped()
        found = [next(generator), now()[1], generator.send(5.0), now()[1], generator.throw(KeyError())]
        assert found == [3.0, 1.0, 5.0, 1.0, 5.0]
        assert not is_patched()
        with pytest.raises(StopIteration, match=r"3\.0"):
            next(generator)

    def test_is_judged_once_at_its_end(self):
        def steps():
            yield tf.tanh(X)
            yield relu(X)

        assert len(list(under({"Relu": triple}, steps, strict=True)())) == 2
        with raises(tfgrad2.ContractError, "Round matched no op"):
            list(under({"Round": triple}, steps, strict=True)())

    def test_with_block_stays_open_across_a_plain_yield(self):
        @contextlib.contextmanager
        def mine():
            with tripling():
                yield

        with mine():
            assert now() == TRIPLED
        with contextlib.ExitStack() as stack:
            stack.enter_context(tripling())
            assert now() == TRIPLED
        assert now() == OWN


@pytest.mark.once
def test_interrupt_at_any_line_leaves_no_scope_open():
    scope, x = tripling(), tf.constant(X)

    def use():
        with scope:
            relu(x)

    def interrupt_at(step):
        events = itertools.count()

        def trace(frame, event, argument):
            if not frame.f_globals["__name__"].endswith((".entering", ".scope", ".state")):
                return None
            # Python delivers no signal between the end of a `with` block and the release of its lock.
            counts = event == "call" or (event == "line" and "lock" not in frame.f_code.co_names)
            if counts and next(events) == step:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            use()
        except KeyboardInterrupt as error:
            return error  # Its traceback stays alive, as at a prompt.
        finally:
            sys.settrace(previous)

    use()
    for step in itertools.count():
        error = interrupt_at(step)
        assert not is_patched()
        assert now() == OWN
        if error is None:
            break
    assert step > 50


@pytest.mark.once
def test_first_scope_after_the_main_thread_has_returned():
    code = """
        import threading, tensorflow as tf, tfgrad2
        tf.compat.v1.enable_eager_execution()
        scoped, run = tfgrad2.override_gradients({"Round": "Identity"})(tf.round), tfgrad2.testing.run
        def train():
            threading.main_thread().join()
            print(run(scoped, 0.3, mode="eager")[1][0])
        threading.Thread(target=train).start()
    """
    assert run_python(code).strip() == "1.0"


def test_name_that_is_registered_again(mode):
    function = traced(relu)
    for factor in 2.0, 5.0:
        compat.RegisterGradient("OverridesTestAgain")(lambda op, dy, factor=factor: factor * dy)
        assert gradient(under({"Relu": "OverridesTestAgain"}, function), mode=mode) == [factor] * 3


def test_released_pickle_of_a_scope_opens():
    stored = Path(__file__).with_name("scopes_0.1.pickle").read_bytes()
    for scope in pickle.loads(stored):
        assert gradient(pickle.loads(pickle.dumps(scope))(relu), dy=[1.0, -1.0, 1.0])[2] == 1.0


SETTINGS = types.ModuleType("settings")
FACTOR = None


class Holder:
    def __init__(self, factor):
        self.factor, self.unread = factor, object()

    def __call__(self, op, dy):
        return self.read() * dy

    def read(self):
        return self.factor


def by_global(factor):
    global FACTOR
    FACTOR = factor
    return lambda op, dy: FACTOR * dy


def by_module(factor):
    SETTINGS.factor = factor
    return lambda op, dy: SETTINGS.factor * dy


def by_mutation(factor, box={}):  # noqa: B006
    box["factor"] = np.float32([factor])
    return lambda op, dy: box["factor"] * dy


def by_helper(factor, holder=Holder(None)):  # noqa: B008
    holder.factor = factor
    return lambda op, dy: tf.multiply(dy, (lambda other: other.read())(holder))


MAKERS = {
    "closure": lambda factor: lambda op, dy: np.abs(factor) * dy,
    "partial": lambda factor: functools.partial(lambda k, op, dy: k * dy, factor),
    "object": Holder,
    "global": by_global,
    "module": by_module,
    "mutation": by_mutation,
    "helper": by_helper,
}


class TestEqualRules:
    @pytest.mark.parametrize("kind", MAKERS)
    def test_same_code_and_values_share_a_trace_and_other_values_do_not(self, kind):
        traces = []
        function = traced(lambda x: traces.append(None) or relu(x))
        for factor in 2.0, 2.0, 5.0, 5.0:
            assert gradient(under({"Relu": MAKERS[kind](factor)}, function)) == [factor] * 3
        assert len(traces) == 2

    @pytest.mark.parametrize("stored", [False, True])
    def test_same_rule_follows_a_changing_number_but_not_its_own_log(self, stored):
        traces, log, settings, logger = [], [], {}, logging.getLogger("rules")
        function = traced(lambda x: traces.append(None) or relu(x))
        function = function.get_concrete_function(tf.constant(X)) if stored else function

        def rule(op, dy):
            log.append(op.type)
            logger.debug("%s", op.type)
            return settings["scale"] * dy

        scoped = under({"Relu": rule}, lambda x: function(x) + relu(x))
        for settings["scale"] in 1.0, 1.0, 1.0, 2.0, 2.0, 3.0:
            assert gradient(scoped) == [2 * settings["scale"]] * 3
        assert len(traces) == (1 if stored else 3)

    def test_comparing_rules_runs_none_of_their_code(self):
        ran = []

        class Config(dict):
            __getattr__ = dict.__getitem__

        class Spy:
            __slots__ = ("factor",)

            def __getattribute__(self, name):
                ran.extend([name] * (name != "factor"))
                return object.__getattribute__(self, name)

            def __hash__(self):
                ran.append("hash")
                return 0

        config, spy, function = Config(), Spy(), traced(relu)
        config[spy] = None
        ran.clear()
        for config["scale"], spy.factor in (2.0, 1.0), (3.0, 1.0), (3.0, 2.0):
            scoped = under({"Relu": lambda op, dy: config.scale * spy.factor * dy}, function)
            assert gradient(scoped) == [config.scale * spy.factor] * 3
        assert ran == []

    def test_hidden_state_is_never_taken_for_equal(self):
        function, counter = traced(relu), itertools.count(1)
        found = [gradient(under({"Relu": lambda op, dy: next(counter) * dy}, function))[0] for _ in range(2)]
        assert found[0] < found[1]

    def test_older_rule_that_has_changed_since_is_not_reused(self):
        function, first = traced(relu), Holder(2.0)
        under({"Relu": first}, function)(tf.constant(X))
        first.factor = 9.0
        assert gradient(under({"Relu": Holder(2.0)}, function)) == [2.0] * 3

    @pytest.fixture
    def dropout(self):
        return traced(lambda x: tf.nn.dropout(relu(x), rate=0.5, seed=1))

    @pytest.mark.parametrize("scope", [tfgrad2.override_gradients, compat.gradient_override_map])
    def test_fresh_lambda_draws_fresh_masks(self, dropout, scope):
        limit = tf.Variable(1.0)
        masks = [scope({"Relu": lambda op, dy: limit * dy})(dropout)(tf.ones(64)) for _ in range(4)]
        assert len({mask.numpy().tobytes() for mask in masks}) == 4

    def test_random_function_that_is_traced_again_and_again_warns(self, dropout):
        with pytest.warns(tfgrad2.OverrideWarning, match="random ops.*tf.Variable"):
            for factor in range(3):
                scaling(float(factor))(dropout)(tf.ones(4))


@pytest.mark.once
def test_without_private_modules_everything_is_right_or_refused():
    code = """
        import builtins, importlib, sys
        import numpy as np, tensorflow as tf
        tf.compat.v1.enable_eager_execution()

        def denying(stock):
            def load(name, *args, **kwargs):
                if name.startswith(("tensorflow.python", "tensorflow.core")):
                    if sys._getframe(1).f_globals["__name__"].startswith("tfgrad2"):
                        denied.append(name)
                        raise ImportError(name)
                return stock(name, *args, **kwargs)
            return load

        denied = []
        builtins.__import__, importlib.import_module = map(denying, (__import__, importlib.import_module))
        import tfgrad2.overrides, tfgrad2.keras
        from tfgrad2 import compat
        from tfgrad2.testing import run
        assert denied == [], denied

        seven = lambda op, dy: 7 * dy
        class Op:
            input_descriptors = output_descriptors = [tf.TensorSpec(None, tf.float32)]
            forward, backward = staticmethod(np.square), lambda self, dys, xs, ys: [7 * dys[0]]
            method = compat.make_tf_fun(tf.float32, seven)(lambda self, x: x)
        compat.RegisterGradient("Seven")(seven)
        scopes = [tfgrad2.override_gradients({"Relu": seven}), tfgrad2.guided_backprop()]
        scopes += [compat.gradient_override_map({"Relu": compat.register_to_random_name(seven)})]
        others = [lambda x: compat.py_func(np.square, [x], tf.float32, grad=seven), Op().method]
        others += [compat.use_gradient(seven)(tf.square), lambda x: compat.custom_op(Op())(x)[0]]
        others += [lambda x: 7 * x + compat.py_func(np.square, [tf.stop_gradient(x)], tf.float32)]
        for function in [scope(tf.nn.relu) for scope in scopes] + others:
            for mode in tfgrad2.testing.MODES:
                try:
                    assert run(function, 1.0, mode=mode)[1][0] == 7 and function in others
                except tfgrad2.UnsupportedError as error:
                    assert tf.__version__ in str(error)
    """
    run_python(code)
