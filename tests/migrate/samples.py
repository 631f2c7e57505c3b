"""One small module before and after its port, for the tests of everything but the fixers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]

BEFORE = """\
import tensorflow as tf

def rounded(x):  # arrondi à l'entier
    g = tf.get_default_graph()
    with g.gradient_override_map({"Round": "Identity"}):
        return tf.round(x)
"""

AFTER = """\
import tensorflow as tf
import tfgrad2

def rounded(x):  # arrondi à l'entier
    with tfgrad2.compat.gradient_override_map({"Round": "Identity"}):
        return tf.round(x)
"""
