"""TensorFlow as 1.15 had it, on every release: `import tfgrad2.tf1 as tf`.

It is `tensorflow.compat.v1`, with Keras 2 behind `tf.keras`, `tf.layers` and the RNN cells, and with the
common parts of `tf.contrib`. Write `tfgrad2.tf1` for `tensorflow` in any import, and
`tfgrad2.tf1.standalone_keras` for `keras`. On TF 1.15 these are TensorFlow and Keras themselves.

Importing it switches the whole process to graph mode. To work with tapes, call
`tf.enable_eager_execution()` before any op is built.
"""

import sys
from typing import TYPE_CHECKING, Any

from tfgrad2._base import v1_imports

v1_imports.ask_for_keras_2()

from tfgrad2.tf1 import _namespaces  # noqa: E402 (It imports TensorFlow, which reads that request.)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


sys.modules[__name__] = _namespaces.install(sys.modules[__name__])
