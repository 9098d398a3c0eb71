"""Train on scikit-learn's digits with `hvd.train.fit`, in a way that survives being killed.

    mpiexec -n 2 python examples/fit_digits.py --checkpoint /tmp/digits

Stop it at any moment, and run the same command again. It goes on from the last checkpoint, and ends
with the same weights as a run that was never stopped. At SIGTERM it first saves the step it is on.
"""

import argparse
import hashlib

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvd
from hvd.torch import SyncBatchNorm
from hvd.train import fit, validation_one_epoch


def load_data():
    """This rank's share of the training, validation and test sets. The shares need not be equal."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32").reshape(-1, 1, 8, 8)
    rest, test = train_test_split(
        range(len(labels)), test_size=0.2, random_state=0, stratify=labels
    )
    training, validation = train_test_split(rest, test_size=0.2, random_state=0)
    shares = (part[hvd.rank() :: hvd.size()] for part in (training, validation, test))
    return [TensorDataset(torch.tensor(images[own]), torch.tensor(labels[own])) for own in shares]


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        SyncBatchNorm(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(16 * 8 * 8, 10),
    )


def cross_entropy(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels), len(labels)


def accuracy(model, batch):
    images, labels = batch
    return (model(images).argmax(1) == labels).float().mean(), len(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--max-steps", type=int, help="stop after so many steps in all")
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())  # fit starts all ranks from rank 0's weights

    training, validation, test = load_data()
    model = network()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), lr=0.003), model.named_parameters(), shard_state=True
    )
    curve = fit(
        model,
        optimizer,
        DataLoader(training, 32, shuffle=True),
        cross_entropy,
        epochs=args.epochs,
        max_steps=args.max_steps,
        validation_batches=DataLoader(validation, 256),
        schedule=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs),
        patience=10,
        keep_best=True,
        checkpoint=args.checkpoint,
    )

    score = validation_one_epoch(model, DataLoader(test, 256), accuracy)
    weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    if hvd.rank() == 0:
        best = min(curve, key=lambda result: result.validation_loss)
        print(f"Kept epoch {best.epoch} of {len(curve)}. Test accuracy {score:.1%}.")
        print(f"Weights: sha256 {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
