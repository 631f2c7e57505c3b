"""`keras` is each Keras of this environment, and `mode` says whether it runs eagerly or in a TF1 graph."""

import importlib
import importlib.util

import pytest
import tensorflow as tf

from tests.keras.support import is_keras_3

# tf_keras is imported beside Keras 3, without TF_USE_LEGACY_KERAS. Keras 3 has no TF1 mode.
PACKAGES = ["tf.keras", *(["tf_keras"] if importlib.util.find_spec("tf_keras") else [])]
IN_A_GRAPH = [] if is_keras_3(tf.keras) else [("tf.keras", "graph")]


def pytest_generate_tests(metafunc):
    if "mode" in metafunc.fixturenames:
        metafunc.parametrize("keras,mode", [(p, "eager") for p in PACKAGES] + IN_A_GRAPH, indirect=True)
    elif "keras" in metafunc.fixturenames:
        metafunc.parametrize("keras", PACKAGES, indirect=True)


@pytest.fixture
def keras(request):
    return tf.keras if request.param == "tf.keras" else importlib.import_module(request.param)


@pytest.fixture
def mode(request):
    if request.param == "eager":
        yield request.param
    else:
        with tf.Graph().as_default(), tf.compat.v1.Session():
            yield request.param
