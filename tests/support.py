"""What the tests of every subject share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2

ROOT = Path(__file__).parent.parent
TF = tuple(int(part) for part in tf.__version__.split(".")[:2])


def assert_close(actual, expected, rtol=1e-6, atol=0.0):
    """Like `assert_allclose`, but shapes must be equal, not just broadcast."""
    assert actual is not None, f"got None, expected {expected}"
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


@contextlib.contextmanager
def raises(kind, *fragments):
    """Expect `kind`, or the `OpError` in which a running graph re-raises it, holding every fragment."""
    with pytest.raises((kind, tf.errors.OpError)) as caught:
        yield caught
    error = caught.value
    # str() of an OpError quotes the caller's source on old versions, and would match any fragment.
    message = error.message if isinstance(error, tf.errors.OpError) else str(error)
    if isinstance(error, tf.errors.OpError) and issubclass(kind, tfgrad2.Error):
        assert kind.__name__ in message
    for fragment in fragments:
        assert fragment in message


def run_python(code, *args, cwd=None, env=None):
    """Run code in a fresh process, which must succeed, and return what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
