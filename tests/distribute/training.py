"""One training step of a small model, which each strategy must reproduce."""

import numpy as np
import tensorflow as tf

import tfgrad2

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)
W = np.float32([0.5, 2.0])
#: One step down the mean over the batch of sum((x * W)**3), at x = X + 1.
EXPECTED = W - 0.1 * np.mean(3 * (X + 1) ** 3 * W**2, axis=0)

cube = tfgrad2.with_gradient(
    lambda x, w: ((x * w) ** 3, x * w),
    lambda op, dy: (3 * op.saved**2 * op.inputs[1] * dy, 3 * op.saved**2 * op.inputs[0] * dy),
    saves=True,
    name="cube",
)


def step(strategy, wrap=tf.function, worker=None):
    """The weights after one step, in which each replica takes its share of the batch.

    Old versions number each worker's replicas from 0, so a worker says which share is its own.
    """
    with strategy.scope():
        w = tf.Variable(W)
    rows = len(X) // strategy.num_replicas_in_sync

    def replica():
        context = tf.distribute.get_replica_context()
        start = tf.cast(context.replica_id_in_sync_group if worker is None else worker, tf.int32) * rows
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(cube(tf.constant(X + 1)[start : start + rows], w)) / len(X)
        return w - 0.1 * context.all_reduce(tf.distribute.ReduceOp.SUM, tape.gradient(loss, w))

    def update():
        run = strategy.run if hasattr(strategy, "run") else strategy.experimental_run_v2  # Before 2.2.
        return strategy.experimental_local_results(run(replica))[-1]

    return wrap(update)().numpy()
