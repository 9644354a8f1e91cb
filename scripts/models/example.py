"""Make the models and samples in docs/examples, which the guides use.

Their weights are random, except those of the model of gestures.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from circlepass.formats import model_bytes
from circlepass.ir import Array, Model, TensorType, Value
from circlepass.rewrite import build_graph, op

FOLDER = Path(__file__).resolve().parents[2] / "docs" / "examples"
TOKENS, WIDTH, SIDE = 8, 16, 16


def random(*shape: int) -> Array:
    return (np.random.default_rng(shape).standard_normal(shape) / 4).astype(np.float32)


def attention() -> bytes:
    """Queries times keys is converted to a FULLY_CONNECTED with run-time weights."""

    def run(tokens: Any) -> Any:
        query, key, value = (tokens @ weights for weights in random(3, WIDTH, WIDTH))
        return tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 4) @ value

    module, spec = tf.Module(), tf.TensorSpec((TOKENS, WIDTH), tf.float32, "tokens")
    module.run = tf.function(run, input_signature=[spec])
    functions = [module.run.get_concrete_function()]
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions(functions, module).convert())


def classifier() -> bytes:
    """As it comes from PyTorch by way of ONNX: channels first, with nothing fused."""
    image = Value(TensorType("FLOAT32", (-1, 3, SIDE, SIDE)), "image")
    padded = op.PAD(op.TRANSPOSE(image, [0, 2, 3, 1]), [[0, 0], [1, 1], [1, 1], [0, 0]])
    convolved = op.CONV_2D(padded, random(8, 3, 3, 3), random(8), padding="VALID")
    normed = op.TRANSPOSE(convolved, [0, 3, 1, 2]) / (1 + random(8, 1, 1)) + random(8, 1, 1)
    features = op.MEAN(op.GELU(normed), [2, 3])
    scores = op.SOFTMAX(op.FULLY_CONNECTED(features, random(4, 8) * 8) + random(4))
    graph = build_graph([image], [scores], "main")
    names = "pixels padded conv channels scaled norm gelu features product logits scores"
    for node, name in zip(graph.nodes, names.split(), strict=True):
        graph.rename(node.output, name)
    return model_bytes(Model([graph]))


def bigru() -> bytes:
    return _recurrent(keras.layers.Bidirectional(keras.layers.GRU(16, return_sequences=True)))


def gru() -> bytes:
    return _recurrent(keras.layers.GRU(16, return_sequences=True))


def _recurrent(layer: Any) -> bytes:
    steps = keras.Input((32, 8), batch_size=1, name="frames")
    model = keras.Model(steps, layer(steps))
    return bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


def quantized() -> bytes:
    """In int8, with float inputs and outputs."""
    image = keras.Input((SIDE, SIDE, 3), name="image")
    features = keras.layers.Conv2D(8, 3, strides=2, activation="relu")(image)
    scores = keras.layers.Dense(4)(keras.layers.Flatten()(features))
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(image, scores))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in random(20, 1, SIDE, SIDE, 3))
    return bytes(converter.convert())


def motions(count: int, seed: int) -> tuple[Array, Array]:
    """Made-up readings of a motion sensor with six axes. Each of four gestures has its own pace."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 4
    angles = (0.1 + 0.15 * labels[:, None, None]) * np.arange(128)[:, None] + np.arange(6)
    waves = np.sin(angles + rng.uniform(0, 2 * np.pi, (count, 1, 1)))
    return (waves + rng.normal(0, 0.3, waves.shape)).round(1).astype(np.float32), labels


def gestures() -> bytes:
    layers = keras.Sequential([keras.layers.GRU(32), keras.layers.Dense(4)])
    layers.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    layers.fit(*motions(512, seed=0), epochs=6, verbose=0)
    readings = keras.Input((128, 6), batch_size=1, name="motion")
    model = keras.Model(readings, layers(readings))
    return bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for make in (attention, classifier, bigru, gru, quantized, gestures):
        (FOLDER / f"{make.__name__}.tflite").write_bytes(make())
    images = random(10, 3, SIDE, SIDE).astype(np.float16)
    np.savez(FOLDER / "samples.npz", images=images, labels=np.arange(10) % 4)
    readings, labels = motions(48, seed=1)
    np.savez_compressed(FOLDER / "gestures.npz", x=readings.astype(np.float16), y=labels)
