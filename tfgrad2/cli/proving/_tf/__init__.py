"""The private TensorFlow code with which the proof watches gradients."""
