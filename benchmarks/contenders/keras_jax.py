"""Keras on JAX, with its progress bar, CSV log and best checkpoint."""

import os

from workloads import DEEP_BLOCKS, DEEP_WIDTH, LEARNING_RATE, TRANSFORMER_BLOCKS, TRANSFORMER_HEADS, TRANSFORMER_WIDTH

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers


class Positions(keras.Layer):
    def build(self, shape):
        self.positions = self.add_weight(shape[1:], keras.initializers.RandomNormal(stddev=0.02))

    def call(self, x):
        return x + self.positions


def build(name):
    keras.utils.set_random_seed(0)
    images = keras.Input((28, 28, 1), dtype="uint8")
    x = layers.Rescaling(1 / 255)(images)
    if name == "cnn":
        for filters in (32, 64):
            x = layers.AveragePooling2D(2)(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    if name == "transformer":
        width = TRANSFORMER_WIDTH
        x = Positions()(layers.Dense(width)(layers.Reshape((28, 28))(x)))
        for _ in range(TRANSFORMER_BLOCKS):
            normed = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(TRANSFORMER_HEADS, width // TRANSFORMER_HEADS)(normed, normed)
            x += layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x)))
        x = layers.GlobalAveragePooling1D()(x)
    x = layers.Flatten()(x)
    if name == "deep":
        x = layers.Dense(DEEP_WIDTH)(x)
        for _ in range(DEEP_BLOCKS):
            x += layers.Dense(DEEP_WIDTH)(layers.Dense(DEEP_WIDTH, "relu")(x)) / DEEP_BLOCKS
    for width in {"mlp": (128, 128), "cnn": (256,)}.get(name, ()):
        x = layers.Dense(width, "relu")(x)
    return keras.Model(images, layers.Dense(10)(x))


def train(model, workload, train, test, tick, steps_per_execution=1):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(LEARNING_RATE), loss, metrics=["accuracy"], steps_per_execution=steps_per_execution
    )
    callbacks = [
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.ModelCheckpoint("best.weights.h5", "val_accuracy", save_best_only=True, save_weights_only=True),
    ]
    history = model.fit(*train, workload.batch_size, workload.epochs, validation_data=test, callbacks=callbacks)
    return history.history["val_accuracy"][-1]
