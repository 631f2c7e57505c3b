"""The running TensorFlow's version, for behaviour that cannot be detected."""

import tensorflow as tf

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
