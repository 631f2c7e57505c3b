"""Domain-adversarial training, with a gradient reversal that grows on a schedule.

The labels of the source domain can be read from a shortcut, which is absent from the unlabelled target
domain. Features that hide the domain from a critic have to drop it.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # For TF 1.15.

STEPS, COUNT = 400, 512
rng = np.random.RandomState(0)


def domain(has_shortcut):
    signs = rng.choice([-1.0, 1.0], (COUNT, 1))
    signal = signs + 0.5 * rng.randn(COUNT, 1)
    shortcut = (2 * signs if has_shortcut else 4) + 0.2 * rng.randn(COUNT, 1)
    return tf.constant(np.hstack([signal, shortcut]), tf.float32), tf.constant(signs, tf.float32)


(source, source_signs), (target, target_signs) = domain(True), domain(False)


def logistic_loss(logits, signs):
    return tf.reduce_mean(tf.nn.softplus(-signs * logits))


def train(strength):
    """The accuracy on the target domain."""
    encoder, classifier, critic = tf.Variable([[0.3], [0.3]]), tf.Variable(1.0), tf.Variable([0.0, 0.0])
    weights = [encoder, classifier, critic]
    scale = tf.Variable(0.0, trainable=False)  # A variable, so that the schedule needs no new trace.

    def domain_logits(features):
        return critic[0] * tfgrad2.reverse_gradient(features, scale) + critic[1]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            known, unknown = source @ encoder, target @ encoder
            loss = logistic_loss(classifier * known, source_signs)
            loss += logistic_loss(domain_logits(known), 1.0) + logistic_loss(domain_logits(unknown), -1.0)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.1 * gradient)

    for index in range(STEPS):
        scale.assign(strength * np.tanh(5 * index / STEPS))
        step()
    return np.mean(np.sign(classifier * (target @ encoder)) == target_signs.numpy())


plain, adapted = train(strength=0.0), train(strength=1.0)
print(f"accuracy on the target domain: {plain:.0%} without reversal, {adapted:.0%} with it")
assert plain < 0.6
assert adapted > 0.9
