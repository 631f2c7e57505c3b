"""DeepLIFT and layer-wise relevance propagation (LRP), as rules on an unmodified Keras model.

Writes attribution.png. Each row holds an image, then for the ring and for the cross: DeepLIFT, and LRP.
Then runs DeepLIFT on EfficientNetB0, and on a model for which its rules do not suffice.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # For TF 1.15.

SIZE = 32
rng = np.random.RandomState(0)
rows, columns = np.mgrid[-5:6, -5:6]
SHAPES = np.abs(np.hypot(rows, columns) - 4) < 0.8, (rows == 0) | (columns == 0)


def draw(present):
    """A noisy image with a ring and a cross, or not, in different quarters."""
    image = 0.2 * rng.rand(SIZE, SIZE, 1).astype(np.float32)
    for shape, quarter, shown in zip(SHAPES, rng.permutation(4), present):
        top, left = 16 * np.array(divmod(quarter, 2)) + rng.randint(1, 5, 2)
        image[top : top + 11, left : left + 11, 0] += 0.8 * shape * shown
    return image


def convolution(name, filters, strides, activation):
    """Without a bias, which would take a share of LRP's relevance."""
    options = {"use_bias": False, "kernel_initializer": tf.keras.initializers.he_normal(filters + strides)}
    return tf.keras.layers.Conv2D(filters, 3, strides, "same", activation=activation, name=name, **options)


model = tf.keras.Sequential(
    [
        tf.keras.Input((SIZE, SIZE, 1)),
        convolution("edges", 8, 1, "relu"),
        convolution("parts", 16, 2, "relu"),
        convolution("shapes", 24, 2, "swish" if hasattr(tf.keras.activations, "swish") else "relu"),
        tf.keras.layers.GlobalAveragePooling2D(),
        tf.keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros"),
    ]
)
model.compile(tf.keras.optimizers.Adam(0.02), tf.keras.losses.BinaryCrossentropy(from_logits=True))
labels = rng.randint(2, size=(512, 2)).astype(np.float32)
model.fit(np.stack([draw(label) for label in labels]), labels, 16, epochs=6, shuffle=False, verbose=0)


def gradient(model, images, label):
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        scores = model(images)[:, label]
    return tape.gradient(scores, images).numpy()


# DeepLIFT. The batch holds the images and then their references, so a rule sees both.
def swapped(tensor):
    return tf.concat(tf.split(tensor, 2)[::-1], 0)


def rescale(op, dy):
    """The slope of the line from the reference to the input, in the place of the tangent's."""
    (x,), (y,) = op.inputs, op.outputs
    run = x - swapped(x)
    secant = tf.math.divide_no_nan(y - swapped(y), run)
    return tf.where(tf.abs(run) > 1e-5, dy * secant, op.default_gradient(dy))


def shared_product(op, dy):
    """Each factor of a Multiply layer gets the other's mean. A gate may have been broadcast."""

    def share(factor, other):
        axes = [axis for axis, size in enumerate(factor.shape) if size == 1]
        return tf.reduce_sum(dy * (other + swapped(other)) / 2, axes, keepdims=True)

    a, b = op.inputs
    return share(a, b), share(b, a)


def pooled_change(op, dy):
    """Max pooling gives a window's change to the larger of the two maxima, in the image or the reference."""
    (x,), (y,) = op.inputs, op.outputs
    gain, loss = (op.default_gradient(each * tf.nn.relu(y - swapped(y))) for each in (dy, swapped(dy)))
    return tf.math.divide_no_nan(gain - swapped(loss), x - swapped(x))


# Linear layers need no rule. Each activation is one op to its rule, whichever ops this release makes it of.
RULES = dict.fromkeys(["Relu", "Relu6", "Sigmoid", "Tanh", "gelu", "silu", "hard_silu"], rescale)
RULES.update({tf.keras.layers.Multiply: shared_product, "MaxPool": pooled_change})


def deep_lift(model, images, references, label):
    """Maps that sum to the change in the score. If they do not, this says at which layers they went wrong."""
    both = np.concatenate([images, references])
    with tfgrad2.override_gradients(RULES):
        maps = gradient(model, both, label)[: len(images)] * (images - references)
    change = (model(images) - model(references)).numpy()[:, label]
    if not np.allclose(maps.sum(axis=(1, 2, 3)), change, rtol=1e-2, atol=1e-3):
        print(f"DeepLIFT does not add up: {', '.join(leaking_layers(model, both, label))} would need a rule.")
    return maps


def leaking_layers(model, both, label):
    """The layers that pass on more or less of the change in the score than they receive."""
    found = []

    def carried(gradients, tensors):
        pairs = zip(tf.nest.flatten(gradients), tensors)
        return sum(tf.reduce_sum(tf.split(g * (t - swapped(t)), 2)[0]) for g, t in pairs if g is not None)

    def audit(op, *dys):
        rule = RULES.get(type(op.instance))
        dxs = rule(op, *dys) if rule else op.default_gradient(*dys)
        if not np.isclose(carried(dxs, op.inputs), carried(dys, op.outputs), rtol=1e-2, atol=1e-4):
            found.append(f"{op.name} ({op.type})")
        return dxs

    with tfgrad2.override_gradients({**RULES, **{type(layer): audit for layer in model.layers}}):
        gradient(model, both, label)
    return found[::-1]


# LRP. A tensor's relevance is its value times its gradient; the plain gradient is then the rule LRP-0.
GAMMA = {"edges": 10.0, "parts": 0.25, "shapes": 0.0}


def lrp_gamma(op, dy):
    """Share out each unit's relevance as if its positive weights were larger, by a factor for each layer."""
    x, kernel = op.inputs
    favoured = kernel + GAMMA[op.layer] * tf.nn.relu(kernel)
    with tf.GradientTape() as tape:
        tape.watch(x)
        z = tf.nn.conv2d(x, favoured, op.get_attr("strides"), op.get_attr("padding").decode())
    return tape.gradient(z, x, tf.math.divide_no_nan(dy * op.outputs[0], z)), None


def lrp_swish(op, dy):
    """Swish is x * sigmoid(x). The gate takes no share of the relevance."""
    return dy * tf.sigmoid(op.inputs[0])


lrp_model = tfgrad2.keras.with_overrides(model, {"Conv2D": lrp_gamma, "silu": lrp_swish})


def tiles(maps):
    """Red for what adds to the score and blue for what takes from it, one map below the other."""
    scaled = maps / np.abs(maps).max(axis=(1, 2), keepdims=True)
    ink = np.abs(scaled) ** 0.7 * np.where(scaled > 0, (40, 235, 225), (235, 150, 40))
    return np.concatenate(np.pad(255 - ink, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=160))


images = np.stack([draw((1, 1)) for _ in range(3)])
grey, black = np.full_like(images, 0.1), np.zeros_like(images)
picture = [np.concatenate(np.pad(255 * images.repeat(3, 3), [(0, 0), (1, 1), (1, 1), (0, 0)], "constant"))]
for label, shape in enumerate(["ring", "cross"]):
    for method, reference, maps in [
        ("DeepLIFT", grey, deep_lift(model, images, grey, label)),
        ("LRP", black, images * gradient(lrp_model, images, label)),
    ]:
        total, change = maps.sum(axis=(1, 2, 3)), (model(images) - model(reference)).numpy()[:, label]
        print(f"{method}, {shape}: the maps sum to {total.round(3)}; the score changes by {change.round(3)}")
        assert np.allclose(total, change, rtol=1e-3, atol=1e-3)
        picture.append(tiles(maps))

pixels = np.concatenate(picture, axis=1).repeat(4, axis=0).repeat(4, axis=1).astype(np.uint8)
tf.io.write_file("attribution.png", tf.image.encode_png(pixels))

# Softmax, layer normalisation and attention are not linear, and have no rule here.
steps = [tf.keras.layers.ReLU(), tf.keras.layers.MaxPool2D(), tf.keras.layers.Flatten()]
normalised = tf.keras.layers.LayerNormalization(name="norm")
total = tf.keras.layers.Dense(1, kernel_initializer=tf.keras.initializers.he_normal(0))
leaky = tf.keras.Sequential([tf.keras.Input((SIZE, SIZE, 1)), *steps, normalised, total])
halved = images[:, ::-1] / 2
assert leaking_layers(leaky, np.concatenate([images, halved]), 0) == ["norm (LayerNormalization)"]
deep_lift(leaky, images, halved, 0)

if hasattr(tf.keras.applications, "EfficientNetB0"):  # From TensorFlow 2.3. For real use, load its weights.
    network = tf.keras.applications.EfficientNetB0(
        weights=None, input_shape=(SIZE, SIZE, 3), classes=2, classifier_activation=None
    )
    photos = 255 * rng.rand(64, SIZE, SIZE, 3).astype(np.float32)
    for layer in network.layers:  # Random weights give no signal until the statistics fit them.
        if isinstance(layer, tf.keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(photos, training=True)
    total = deep_lift(network, photos[:1], photos[1:2], 0).sum()
    change = (network(photos[:1]) - network(photos[1:2])).numpy()[0, 0]
    print(f"DeepLIFT, EfficientNetB0: the map sums to {total:.3f}; the score changes by {change:.3f}")
    assert np.isclose(total, change, rtol=1e-2, atol=1e-3)
