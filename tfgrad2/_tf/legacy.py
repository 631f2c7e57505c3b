"""What only `tfgrad2.compat` needs of TensorFlow's internals."""

from tfgrad2._tf.hooks import registry


def unregister_gradient(name: str) -> None:
    """TensorFlow has no way to take a name out of its gradient registry."""
    registry.gradients._registry.pop(name, None)
