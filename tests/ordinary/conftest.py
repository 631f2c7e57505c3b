import pytest
import tensorflow as tf

from tests.contract.conftest import mode  # noqa: F401


@pytest.fixture(autouse=True)
def _own_graph(request):
    """In graph mode the whole test runs in one graph and session, so a program can make variables."""
    if "mode" in request.fixturenames and request.getfixturevalue("mode") == "graph":
        with tf.Graph().as_default(), tf.compat.v1.Session():
            yield
    else:
        yield
