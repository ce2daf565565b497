"""A Horovod training loop that was written for SOK 2, ported. Comments show the lines that it had.

horovodrun -np 2 python examples/ported_from_sok.py
"""

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

import densedemo

STEPS, SAVE_EVERY, BATCH_SIZE, LEARNING_RATE = 40, 20, 64, 1.0


def global_batch(step):
    """Returns made-up samples: a list of tags, a list of item ids and a label for each."""
    random = np.random.default_rng(step)
    tags = [random.integers(20, size=random.integers(1, 4)) for _ in range(BATCH_SIZE)]
    items = [random.integers(30, size=random.integers(1, 6)) << 40 for _ in range(BATCH_SIZE)]
    return tags, items, np.float32([[min(bag) < 5] for bag in tags])


def build_model():
    # tag_table = sok.Variable(tf.random.uniform((20, 4), -0.05, 0.05))
    # item_table = sok.DynamicVariable(dimension=8)
    tag_table = densedemo.Table("tags", width=4, rows=20)
    item_table = densedemo.Table("items", width=8)

    # vectors = sok.lookup_sparse([tag_table, item_table], ids, combiners=["sum", "mean"])
    ids = [keras.Input((None,), dtype="int64", ragged=True) for _ in range(2)]
    vectors = densedemo.Embedding([tag_table, item_table], combiner=["sum", "mean"])(ids)
    return keras.Model(ids, keras.layers.Dense(1, name="logit")(keras.ops.concatenate(vectors, 1)))


def main():
    # hvd.init(), the choice of a GPU by hvd.local_rank(), and sok.init()
    densedemo.init("horovod")
    model = build_model()
    loss_function = keras.losses.BinaryCrossentropy(from_logits=True)

    # sok.OptimizerWrapper(keras.optimizers.SGD(LEARNING_RATE)), and a second SGD for the dense weights
    optimizer = densedemo.Optimizer("sgd", LEARNING_RATE)

    # sok.load("checkpoints", tables, optimizer); hvd.broadcast_variables(dense_weights, 0)
    first_step = densedemo.restore("checkpoints", model, optimizer, missing_ok=True).step

    @tf.function(reduce_retracing=True)
    def train_step(ids, labels):
        with tf.GradientTape() as tape:
            loss = loss_function(labels, model(ids, training=True))
        # sok.filter_variables, hvd.allreduce of the dense gradients, and apply_gradients twice
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    own = slice(hvd.rank(), None, hvd.size())
    for step in range(first_step, STEPS):
        tags, items, labels = global_batch(step)
        ids = [tf.ragged.constant(bags[own], tf.int64) for bags in (tags, items)]
        loss = train_step(ids, labels[own])
        if (step + 1) % SAVE_EVERY == 0:
            # sok.dump("checkpoints", tables, optimizer), and a file for the dense weights
            densedemo.save("checkpoints", model, optimizer)
            mean_loss = hvd.allreduce(loss)
            if hvd.rank() == 0:
                print(f"step {step + 1}: loss {mean_loss:.4f}")


if __name__ == "__main__":
    main()
