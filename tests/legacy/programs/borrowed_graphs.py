"""Takes the graph from a tensor, enters it and passes it on; names a gradient per object."""
import uuid

import tensorflow as tf

INPUT = [0.3, 1.6, -2.2]


def rounded(graph, x):
    with graph.gradient_override_map({"Round": "Identity"}):
        return tf.round(x)


class Scale(object):
    def __init__(self, factor):
        self.label = "Scale" + uuid.uuid4().hex
        tf.RegisterGradient(self.label)(lambda op, dy: factor * dy)

    def __call__(self, x):
        g = x.graph
        with g.as_default(), g.gradient_override_map({"Identity": self.label}):
            return tf.identity(x)


def f(x):
    double, tenfold = Scale(2.0), Scale(10.0)
    return double(rounded(x.graph, x)) + tenfold(x)
