"""Makes the optimizer of a run, with the schedule of its learning rates."""

import keras

from densedemo.kernels.rules import rule_named
from densedemo.runner.config import TrainConfig
from densedemo.training.optimizer import Optimizer
from densedemo.training.schedule import WarmUpAndDecay


def make_optimizer(train: TrainConfig, steps_per_epoch: int, earlier_updates: int = 0) -> Optimizer:
    """Returns the optimizer. Its schedule begins once it has counted `earlier_updates`."""
    has_schedule = train.lr_schedule != "constant" or train.warmup_steps > 0
    decay_steps = train.decay_steps or train.scheduled_steps(steps_per_epoch) - train.warmup_steps

    def schedule(rate: float) -> WarmUpAndDecay:
        shape = train.lr_schedule, train.warmup_steps, decay_steps
        return WarmUpAndDecay(rate, *shape, start=earlier_updates, batches=train.accumulation_steps)

    rate = schedule(train.learning_rate) if has_schedule else train.learning_rate
    table_rate = train.embedding_learning_rate
    return Optimizer(
        train.optimizer,
        rate,
        embedding_learning_rate=schedule(table_rate) if has_schedule and table_rate else table_rate,
        dense=_accumulating(train, rate) if train.accumulation_steps > 1 else None,
        global_clipnorm=train.global_clipnorm,
        weight_decay=train.weight_decay,
        table_schedule=schedule(1.0) if has_schedule else None,
        beta_1=train.beta1,
        beta_2=train.beta2,
        epsilon=train.epsilon,
    )


def _accumulating(train: TrainConfig, rate: float | WarmUpAndDecay) -> keras.Optimizer:
    """Returns the rule's Keras optimizer for the dense weights, set to accumulate gradients."""
    rule = rule_named(train.optimizer, train.beta1, train.beta2, train.epsilon)
    plain = rule.keras_optimizer(keras.optimizers, rate)
    options = {
        "gradient_accumulation_steps": train.accumulation_steps,
        "weight_decay": train.weight_decay or None,
    }
    return type(plain).from_config(plain.get_config() | options)
