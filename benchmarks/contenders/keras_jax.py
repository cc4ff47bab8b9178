"""Keras on JAX, with its progress bar, CSV log and best checkpoint. It has models for the whole jobs only."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers


class Positions(keras.Layer):
    def build(self, shape):
        self.positions = self.add_weight(shape[1:], keras.initializers.RandomNormal(stddev=0.02))

    def call(self, x):
        return x + self.positions


def mlp(x, widths):
    x = layers.Flatten()(x)
    for width in widths[1:-1]:
        x = layers.Dense(width, "relu")(x)
    return x


def cnn(x):
    for filters in (32, 64):
        x = layers.AveragePooling2D(2)(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return layers.Dense(256, "relu")(layers.Flatten()(x))


def transformer(x, width, heads, depth):
    x = Positions()(layers.Dense(width)(layers.Reshape((28, 28))(x)))
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, width // heads)(normed, normed)
        x += layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x)))
    return layers.Flatten()(layers.GlobalAveragePooling1D()(x))


def deep(x, width, depth):
    x = layers.Dense(width)(layers.Flatten()(x))
    for _ in range(depth):
        x += layers.Dense(width)(layers.Dense(width, "relu")(x)) / depth
    return x


def build(job):
    keras.utils.set_random_seed(0)
    body = {"MLP": mlp, "CNN": cnn, "Transformer": transformer, "Deep": deep}[job.model]
    images = keras.Input((28, 28, 1), dtype="uint8")
    features = body(layers.Rescaling(1 / 255)(images), **job.sizes)
    return keras.Model(images, layers.Dense(10)(features))


def train(model, job, data, test, tick, steps_per_execution=1):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(job.learning_rate), loss, metrics=["accuracy"], steps_per_execution=steps_per_execution
    )
    callbacks = [
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.ModelCheckpoint("best.weights.h5", "val_accuracy", save_best_only=True, save_weights_only=True),
    ]
    history = model.fit(*data, job.batch_size, job.epochs, validation_data=test, callbacks=callbacks)
    return {"test/accuracy": history.history["val_accuracy"][-1]}
