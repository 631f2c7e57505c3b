"""A small CNN with a NumPy activation learns to tell horizontal stripes from vertical ones.

The gradient is ordinary Python that runs at every step, even under `tf.function`. It sees real arrays,
so `print` and `breakpoint()` work in it.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.
STEPS = 40
norms = []


def swish_grad(op, dy):
    if len(norms) % 15 == 0:
        print(f"backward pass {len(norms):2}: dy has shape {dy.shape} and norm {np.linalg.norm(dy):.4f}")
    norms.append(np.linalg.norm(dy))
    y, gate = op.outputs[0], 1 / (1 + np.exp(-op.inputs[0]))
    return (y + gate * (1 - y)) * dy


@tfgrad2.with_gradient(grad=swish_grad)
def swish(x):
    return x / (1 + np.exp(-x))


def make_images(random, count):
    """Noisy 8 by 8 stripes of random phase. The label is 1 for vertical ones."""
    labels = random.randint(2, size=count)
    wave = np.sin(2 * np.arange(8) + random.uniform(0, 2 * np.pi, (count, 1)))
    images = np.where(labels[:, None, None], wave[:, None, :], wave[:, :, None])
    return (images + random.normal(0, 0.5, images.shape))[..., None].astype(np.float32), labels


layers, seeded = tf.keras.layers, tf.keras.initializers.glorot_uniform
model = tf.keras.Sequential(
    [
        layers.Conv2D(8, 3, activation=swish, kernel_initializer=seeded(seed=0)),
        layers.GlobalAveragePooling2D(),
        layers.Dense(2, kernel_initializer=seeded(seed=1)),
    ]
)
optimizer = tf.keras.optimizers.Adam(0.05)


@tf.function
def train(images, labels):
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=model(images))
        loss = tf.reduce_mean(losses)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))


random = np.random.RandomState(0)
test_images, test_labels = make_images(random, 200)


def accuracy():
    return np.mean(np.argmax(model(test_images), axis=1) == test_labels)


print(f"accuracy before training: {accuracy():.2f}")
for _ in range(STEPS):
    train(*make_images(random, 32))
print(f"accuracy after training: {accuracy():.2f}")
assert accuracy() > 0.95
assert len(norms) == STEPS

# Training could succeed with a wrong slope, so it gets a check of its own.
x = np.linspace(-3, 3, 7)
ours, native = (tfgrad2.testing.run(f, x, mode="eager")[1] for f in (swish, lambda x: x * tf.sigmoid(x)))
np.testing.assert_allclose(ours, native)
