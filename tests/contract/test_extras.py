"""Both routes are TensorFlow's public calls. Whatever is private is an extra, which may fail alone."""

import json
import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests.contract import public_cases
from tests.contract.ops import X, cube, cube_fwd, cube_grad
from tests.support import TF, assert_close, raises, run_python
from tfgrad2 import UnsupportedError, with_gradient
from tfgrad2._tf import extras
from tfgrad2.routes import v2
from tfgrad2.testing import MODES, run

CASES = public_cases.RIGHT + public_cases.RIGHT_OR_REFUSED
NAMES = sorted(extras.EXTRAS)


def switch_off(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(vars(extras.EXTRAS[name]), "api", None)


@pytest.mark.parametrize("name", NAMES)
def test_each_extra_works_on_this_release(name):
    extra = extras.EXTRAS[name]
    assert (extra.api is None) == (extra.look_up() is None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_without_any_extra(mode, case, monkeypatch):
    if case is public_cases.saved_values and not tf.executing_eagerly():
        pytest.skip("without eager execution, TensorFlow has no public way to run a tf_fn in a callback")
    switch_off(monkeypatch, *NAMES)
    public_cases.check(case, mode)


def test_a_tf_fn_in_a_callback_is_refused_where_it_cannot_run_eagerly(monkeypatch):
    from tfgrad2._op.on_arrays import OnArrays

    switch_off(monkeypatch, *NAMES)
    with tf.Graph().as_default(), raises(UnsupportedError, "inside a callback", tf.__version__):
        OnArrays(tf.square)(X)


@pytest.mark.once
@pytest.mark.parametrize("name", NAMES)
def test_without_one_extra(name, monkeypatch):
    switch_off(monkeypatch, name)
    for case in CASES:
        for mode in MODES:
            public_cases.check(case, mode)


@pytest.mark.parametrize("fault", ["look_up", "prove"])
def test_an_extra_that_fails_is_switched_off_alone_with_one_warning(fault, monkeypatch):
    extra = extras.EXTRAS["eager fast path"]
    others = [other.api for other in extras.EXTRAS.values() if other is not extra]
    monkeypatch.setitem(vars(extra), "api", extra.api)
    del extra.api
    monkeypatch.setattr(
        extra, fault, (lambda: extras.find("eager.gone:name")) if fault == "look_up" else lambda api: False
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(run(cube, X, mode="eager")[1][0], [3, 12])
    (text,) = [str(warning.message) for warning in caught if "tfgrad2" in str(warning.message)]
    assert tf.__version__ in text
    assert "eager ops are slower" in text
    assert [other.api for other in extras.EXTRAS.values() if other is not extra] == others


@pytest.mark.once
def test_with_every_private_import_denied():
    code = """
        import builtins, importlib, json, sys, warnings
        import tensorflow as tf
        tf.compat.v1.enable_eager_execution()

        def denying(stock):
            def load(name, *args, **kwargs):
                caller = sys._getframe(1).f_globals.get("__name__", "")
                if caller.startswith("tfgrad2") and name.startswith(("tensorflow.python", "tensorflow.core")):
                    raise ImportError(name)
                return stock(name, *args, **kwargs)
            return load

        builtins.__import__ = denying(builtins.__import__)
        importlib.import_module = denying(importlib.import_module)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import tfgrad2
            from tests.contract import public_cases as cases
            for case in cases.RIGHT + cases.RIGHT_OR_REFUSED:
                for mode in tfgrad2.testing.MODES:
                    cases.check(case, mode)
            cases.checkers()
        print(json.dumps([str(w.message) for w in caught if "tfgrad2" in str(w.message)]))
    """
    (text,) = json.loads(run_python(code).splitlines()[-1])
    assert tf.__version__ in text
    assert "vectorized_map" in text


@pytest.mark.once
@pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")
def test_forward_mode_is_right_or_refused_when_tensorflow_moves_a_function():
    code = """
        import warnings
        import tensorflow as tf
        from tensorflow.python.eager.polymorphic_function import concrete_function
        import tfgrad2
        from tests.contract import public_cases as cases

        builder = concrete_function._TapeGradientFunctions
        moved = builder._build_functions_for_outputs
        builder._build_functions_for_outputs = lambda *args: moved(*args)
        with warnings.catch_warnings(record=True) as caught:
            for mode in tfgrad2.testing.MODES:
                cases.check(cases.forward_mode, mode)
                cases.check(cases.second_derivatives, mode)
        print(sum("forward mode's frames" in str(w.message) for w in caught))
    """
    assert run_python(code).split()[-1] == "1"


def test_the_numpy_call_is_that_of_tf_numpy_function(mode, monkeypatch):
    stock = tf.numpy_function

    def doubling(function, *args, **kwargs):
        return stock(lambda *xs: 2 * np.reshape(function(*xs), 2), *args, **kwargs)

    run(cube, X, mode=mode)  # The extras try the stock function first.
    monkeypatch.setattr(tf, "numpy_function", doubling)
    factor = 1 if mode == "eager" and v2.fast_path else 2
    assert_close(run(cube, X, mode=mode)[0], factor * X**3)


def test_the_gradient_is_the_one_that_the_route_was_given(mode, monkeypatch):
    custom_gradient, register = tf.custom_gradient, tf.RegisterGradient

    def scaled(gradient, factor):
        return lambda *args: [None if g is None else factor * g for g in gradient(*args)]

    def by_custom_gradient(f):
        return custom_gradient(lambda *xs: (f(*xs)[0], scaled(f(*xs)[1], 10)))

    op, names = with_gradient(cube_fwd, cube_grad), []
    run(op, X, mode=mode)
    monkeypatch.setattr(tf, "custom_gradient", by_custom_gradient)
    monkeypatch.setattr(
        tf, "RegisterGradient", lambda name: lambda f: names.append(name) or register(name)(scaled(f, 100))
    )
    factor = 100 if mode == "graph" else 1 if mode == "eager" and v2.fast_path else 10
    assert_close(run(op, X, mode=mode)[1][0], factor * 3 * X**2)
