"""The ResNet example's recipe in PyTorch, for its accuracy."""

import math

import torch
from torch.nn import functional

from benchmarks.published.modules import resnet20
from examples.data import cifar10

BATCH, PADDING = 64, 4


def augmented(images):
    """Each image has its own crop and flip."""
    padded, side = functional.pad(images, [PADDING] * 4), images.shape[-1]
    corners = torch.randint(2 * PADDING + 1, (len(images), 2)).tolist()
    crops = (x[:, i : i + side, j : j + side] for x, (i, j) in zip(padded, corners, strict=True))
    return torch.stack([x.flip(-1) if torch.rand(()) < 0.5 else x for x in crops])


def main(data=None, epochs=20, seed=0):
    def load(*files):
        images, labels, _ = cifar10(data, *files)
        return torch.tensor(images).permute(0, 3, 1, 2).float(), torch.tensor(labels).long()

    torch.manual_seed(seed)
    (x, y), (x_test, y_test) = load("train-1", "train-2"), load("test")
    spread, mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
    module = resnet20().to(memory_format=torch.channels_last)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)

    def logits(images):
        return module(((images - mean) / spread).contiguous(memory_format=torch.channels_last))

    per_epoch = math.ceil(len(x) / BATCH)
    optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9, nesterov=True, weight_decay=5e-4)
    rates = torch.optim.lr_scheduler.MultiStepLR(optimizer, [13 * per_epoch, 17 * per_epoch])
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(logits(augmented(x[batch])), y[batch]).backward()
            optimizer.step()
            rates.step()
    module.eval()
    with torch.no_grad():
        print(f"Test accuracy: {(logits(x_test).argmax(1) == y_test).float().mean():.2%}")
