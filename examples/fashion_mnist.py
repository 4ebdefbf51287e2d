"""Trains a small convolutional network on Fashion-MNIST, with a codec chosen for each layer.

    sudo apt-get install dataset-fashion-mnist
    bpscompress run -n 2 -- python examples/fashion_mnist.py

Fashion-MNIST is by Zalando Research (MIT licence).
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

import bpscompress.mxnet as bps  # before mxnet, so that the exchange can overlap the backward pass

# isort: split
import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn


def load(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        path = folder / f"{split}-{kind}-ubyte.gz"
        if not path.exists():
            raise SystemExit(f"{path} is missing: install dataset-fashion-mnist, or pass --data")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images.astype(np.float32) / 255, read("labels-idx1", 8).astype(np.float32)


def build() -> nn.HybridSequential:
    net = nn.HybridSequential(prefix="")
    net.add(
        nn.Conv2D(32, 5, strides=2, activation="relu", prefix="conv0_"),
        nn.Conv2D(64, 3, strides=2, activation="relu", prefix="conv1_"),
        nn.Dense(256, activation="relu", prefix="hidden_"),
        nn.Dense(10, prefix="output_"),
    )
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="for each worker")
    parser.add_argument("--uncompressed", action="store_true", help="for comparison")
    args = parser.parse_args()

    bps.init()
    images, labels = load(args.data, "train")
    test_images, test_labels = load(args.data, "t10k")
    net = build()

    # These apply to every parameter...
    compression = "onebit momentum=nesterov"
    # ...except where its own attributes say otherwise. Nearly all the weights are in this layer.
    hidden = net.collect_params("hidden_weight")
    hidden.setattr("byteps_compressor_type", "topk")
    hidden.setattr("byteps_compressor_k", "1%")
    hidden.setattr("byteps_ef_type", "vanilla")
    net.collect_params("output_.*").setattr("byteps_compressor_type", "none")
    if args.uncompressed:
        net.collect_params().setattr("byteps_compressor_type", "none")

    # Every worker must take the same number of steps.
    steps = len(images) // (args.batch_size * bps.size())
    schedule = mx.lr_scheduler.CosineScheduler(steps * args.epochs, 0.05, warmup_steps=50)
    trainer = bps.DistributedTrainer(
        net.collect_params(),
        "sgd",
        {"momentum": 0.9, "wd": 1e-4, "lr_scheduler": schedule},
        compression_params=compression,
    )
    bps.broadcast_parameters(net.collect_params())
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

    for epoch in range(args.epochs):
        start = time.perf_counter()
        order = np.random.default_rng(epoch).permutation(len(images))
        share = order[bps.rank() :: bps.size()][: steps * args.batch_size]
        total = 0.0
        for batch in share.reshape(steps, -1):
            with autograd.record():
                loss = loss_of(net(mx.nd.array(images[batch])), mx.nd.array(labels[batch]))
            loss.backward()
            trainer.step(len(batch))
            total += loss.mean().asscalar()
        mean_loss = bps.allreduce(mx.nd.array([total / steps]), name="loss").asscalar()
        if bps.rank() == 0:
            guesses = net(mx.nd.array(test_images)).argmax(1).asnumpy()
            print(
                f"epoch {epoch + 1}: loss {mean_loss:.3f}, test accuracy "
                f"{np.mean(guesses == test_labels):.2%}, {time.perf_counter() - start:.0f} s"
            )

    if bps.rank() == 0:
        tensors = bps.stats().tensors
        for index, name in enumerate(sorted(net.collect_params())):
            sent = tensors[f"gradient_{index}"]
            codec = sent.compression.split()[0]
            print(f"{name:14} {codec:7} {sent.sent_bytes:>13,} bytes sent {sent.ratio:6.1f}x")


if __name__ == "__main__":
    main()
