"""Eager operations, functions and Keras on the GPU. Its epochs are many, so a trial has to cut them."""

import os

import numpy as np
import tensorflow as tf
from keras import Input, Sequential, layers

# Scripts do this, and it must not switch command buffers back on.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=4"

large = tf.ones((64, 1 << 20))
assert "GPU:0" in large.device
del large
tf.config.experimental.reset_memory_stats("GPU:0")

matrix = tf.ones((64, 64))
assert tf.boolean_mask(matrix, tf.range(64, dtype=tf.int64) < 5).shape == (5, 64)
assert int(tf.reduce_sum(tf.constant([2, 3, 4], tf.int64))) == 9
assert tf.function(lambda x: tf.linalg.inv(x @ x))(matrix).shape == (64, 64)


def train(inner, samples, jit_compile):
    model = Sequential([Input(samples.shape[1:]), *inner, layers.Flatten(), layers.Dense(10)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    labels = np.zeros((len(samples), 10), "float32")
    model.fit(samples, labels, epochs=1_000_000, verbose=0)
    assert model.predict(samples, verbose=0).shape == labels.shape


images = np.zeros((64, 16, 16, 3), "float32")
train([layers.Conv2D(8, 3, activation="relu"), layers.BatchNormalization(), layers.MaxPool2D()], images, True)
train([layers.Conv1D(8, 3), layers.BatchNormalization(), layers.LSTM(8)], images[:, 0], False)
