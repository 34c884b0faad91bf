"""Trains on TFRecord files that are read and augmented anew at each epoch, then scans each file."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_artl as artl

STEPS, FILES, ROWS = 32, 8, 500
FEATURES = {
    "signal": tf.io.FixedLenFeature([STEPS, 1], tf.float32),
    "amplitude": tf.io.FixedLenFeature([], tf.float32),
}


def write(folder: Path) -> list[str]:
    """Writes vibrations and their amplitudes. Most of the labels in the fourth file are wrong."""
    random = np.random.default_rng(0)
    files = [str(folder / f"day-{day}.tfrecord") for day in range(FILES)]
    for day, file in enumerate(files):
        amplitudes, phases = random.uniform([1, 0], [3, 2 * np.pi], (ROWS, 2)).T
        signals = amplitudes[:, None] * np.sin(0.7 * np.arange(STEPS) + phases[:, None])
        wrong = random.random(ROWS) < (0.8 if day == 3 else 0.05)
        labels = np.where(wrong, random.uniform(0, 6, ROWS), random.normal(amplitudes, 0.03))
        with tf.io.TFRecordWriter(file) as writer:
            for signal, label in zip(signals, labels, strict=True):
                example = tf.train.Example()
                example.features.feature["signal"].float_list.value.extend(signal)
                example.features.feature["amplitude"].float_list.value.append(label)
                writer.write(example.SerializeToString())
    return files


def parsed(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    batch = tf.io.parse_example(records, FEATURES)
    return batch["signal"], batch["amplitude"]


def augmented(signal: tf.Tensor, amplitude: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return signal + tf.random.normal(tf.shape(signal), stddev=0.05), amplitude


keras.utils.set_random_seed(0)
stages = [layers.Conv1D(16, 5, activation="relu"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
model = artl.ARTLModel(keras.Sequential([keras.Input((STEPS, 1)), *stages]))

with tempfile.TemporaryDirectory() as folder:
    files = write(Path(folder))
    records = tf.data.Dataset.from_tensor_slices(files).interleave(tf.data.TFRecordDataset, FILES)
    model.fit(records.shuffle(1000).batch(32).map(parsed).map(augmented), epochs=10)
    print(model.selection)
    for file in files:
        report = model.outliers(tf.data.TFRecordDataset(file).batch(256).map(parsed))
        print(f"{Path(file).name}: {report.mask.mean():.0%} flagged")
