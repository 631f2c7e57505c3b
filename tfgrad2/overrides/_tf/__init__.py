"""The private TensorFlow hooks behind `override_gradients`. Importing them patches nothing."""
