"""Guided Grad-CAM: show which pixels made an unmodified Keras model see a ring, or a cross.

Writes guided_grad_cam.png. Each row holds an image, then for the ring and for the cross: Grad-CAM, and
Grad-CAM times guided backpropagation.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # For TF 1.15.

SIZE = 32
rng = np.random.RandomState(0)
rows, columns = np.mgrid[-5:6, -5:6]
RING = np.abs(np.hypot(rows, columns) - 4) < 0.8
CROSS = (rows == 0) | (columns == 0)


def draw(present):
    """A noisy image with the chosen shapes in different quarters, and a mask of each quarter."""
    image, masks = 0.3 * rng.rand(SIZE, SIZE), np.zeros((2, SIZE, SIZE), bool)
    for shape, mask, quarter, shown in zip((RING, CROSS), masks, rng.permutation(4), present):
        top, left = 16 * (quarter // 2), 16 * (quarter % 2)
        mask[top : top + 16, left : left + 16] = True
        top, left = top + rng.randint(1, 5), left + rng.randint(1, 5)
        image[top : top + 11, left : left + 11] += 0.7 * shape * shown
    return image[..., None].astype(np.float32), masks


def convolution(filters, strides, seed):
    initializer = tf.keras.initializers.he_normal(seed)
    return tf.keras.layers.Conv2D(
        filters, 3, strides, "same", activation="relu", kernel_initializer=initializer
    )


features = tf.keras.Sequential([convolution(8, 1, 1), convolution(16, 2, 2), convolution(16, 2, 3)])
head = tf.keras.Sequential(
    [tf.keras.layers.GlobalAveragePooling2D(), tf.keras.layers.Dense(2, kernel_initializer="zeros")]
)
model = tf.keras.Sequential([tf.keras.Input((SIZE, SIZE, 1)), features, head])
model.compile(tf.keras.optimizers.Adam(0.02), tf.keras.losses.BinaryCrossentropy(from_logits=True))
labels = rng.randint(2, size=(512, 2)).astype(np.float32)
model.fit(np.stack([draw(label)[0] for label in labels]), labels, 16, epochs=6, shuffle=False, verbose=0)


def grad_cam(images, label):
    """Where the evidence is, coarsely. This uses the true gradient."""
    maps = features(images)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        scores = head(maps)[:, label]
    weights = tf.reduce_mean(tape.gradient(scores, maps), axis=(1, 2), keepdims=True)
    heat = tf.nn.relu(tf.reduce_sum(weights * maps, axis=3, keepdims=True))
    return tf.compat.v2.image.resize(heat, (SIZE, SIZE)).numpy()[..., 0]


def guided_gradient(images, label):
    """Which pixels add to the score, finely."""
    with tf.GradientTape() as tape, tfgrad2.guided_backprop():
        tape.watch(images)
        scores = model(images)[:, label]
    return tf.nn.relu(tape.gradient(scores, images)).numpy()[..., 0]


def tiles(maps, colour):
    scaled = (maps / maps.max(axis=(1, 2), keepdims=True)) ** 0.8
    framed = np.pad(scaled[..., None] * colour, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    return np.concatenate(framed)


images, masks = map(np.stack, zip(*[draw((1, 1)) for _ in range(3)]))
picture = [tiles(images[..., 0], (255, 255, 255))]
for label, (name, colour) in enumerate([("ring", (255, 170, 40)), ("cross", (70, 200, 255))]):
    heat = grad_cam(tf.constant(images), label)
    saliency = heat * guided_gradient(tf.constant(images), label)
    picture += [tiles(heat, colour), tiles(saliency, colour)]
    share = saliency[masks[:, label]].sum() / saliency.sum()
    print(f"{share:.0%} of the saliency for {name!r} lies in the quarter that holds it")
    assert share > 0.75

pixels = np.concatenate(picture, axis=1).repeat(4, axis=0).repeat(4, axis=1).astype(np.uint8)
tf.io.write_file("guided_grad_cam.png", tf.image.encode_png(pixels))
