"""TensorFlow's own names, from 1.15 to 2.22. They are listed because the commands do not import it."""

from __future__ import annotations

from pathlib import Path


def _words(file: str) -> frozenset[str]:
    return frozenset(Path(__file__).with_name(file).read_text("ascii").split())


#: The names in the gradient registry, once TensorFlow is imported.
GRADIENTS = _words("gradients.txt")
#: Those, and the op types that have no entry in it.
OP_TYPES = GRADIENTS | _words("other_ops.txt")
#: What `tf`, `tf.train`, `tf.nn`, `tf.image` and `tf.summary` have in 1.15, and lack in 2.22.
TF1_ONLY = _words("tf1_only.txt")
