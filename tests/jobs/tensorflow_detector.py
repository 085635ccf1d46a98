"""A small convolutional model that serves one image, with memory growth on."""

import sys

import tensorflow as tf

for gpu in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)

filters = [tf.Variable(tf.ones((3, 3, inputs, outputs))) for inputs, outputs in [(3, 16), (16, 32), (32, 8)]]


@tf.function(jit_compile="--xla" in sys.argv)
def detect(image):
    for weights in filters:
        image = tf.nn.relu(tf.nn.conv2d(image, weights, strides=2, padding="SAME"))
    return image


boxes = detect(tf.ones((1, 300, 300, 3)))
print("detected", boxes.numpy().shape, "on", boxes.device.split("device:")[1])
