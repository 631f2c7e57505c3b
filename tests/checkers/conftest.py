import contextlib

import pytest
import tensorflow as tf


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """Where a checker is called. `--no-eager` keeps the second, in a process that has no other."""
    with contextlib.ExitStack() as stack:
        if request.param == "graph":
            stack.enter_context(tf.Graph().as_default())
        yield request.param
