"""Fine-tunes a pretrained PyTorch ResNet-18 on a fifth of CIFAR-10: in dunnock, then in PyTorch.

Both start from the same weights and see the same batches. It needs torch and huggingface_hub.
"""

import copy
import time

import data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import dunnock as dn

BATCH, RATE = 100, 1e-3


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """With the names that timm's and torchvision's weights have."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def in_dunnock(module, x, y, batches):
    model = dn.from_torch(module, x[:1])
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(RATE))
    for batch in batches:
        trainer.step(x[batch], y[batch])
    return dn.to_torch(model, module)


def in_pytorch(module, x, y, batches):
    module.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        images = x[batch].contiguous(memory_format=torch.channels_last)
        F.cross_entropy(module(images), y[batch]).backward()
        optimizer.step()
    return module


def prepared(images, labels, size):
    x = (torch.tensor(images) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return F.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear").contiguous(), torch.tensor(
        labels
    ).long()


def main():
    options = data.parser(__doc__, epochs=1)
    options.add_argument("--size", type=int, default=32, help="resize the images to this")
    arguments = data.parse(options)
    (x, y), (x_test, y_test) = (
        prepared(
            *(each[: arguments.limit] for each in data.cifar10(arguments.data, *files)[:2]),
            arguments.size,
        )
        for files in (["train-1", "train-2"], ["test"])
    )

    torch.manual_seed(arguments.seed)
    pretrained = ResNet18()
    pretrained.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    pretrained.fc = nn.Linear(512, 10)
    batches = [b for _ in range(arguments.epochs) for b in torch.randperm(len(x)).split(BATCH)]

    for name, train in (("dunnock", in_dunnock), ("PyTorch", in_pytorch)):
        start = time.perf_counter()
        module = train(copy.deepcopy(pretrained), x, y, batches).eval()
        seconds = time.perf_counter() - start  # Ours includes the import and the compilation.
        with torch.no_grad():
            guesses = torch.cat([module(part).argmax(1) for part in x_test.split(BATCH)])
        accuracy = (guesses == y_test).float().mean()
        print(f"Test accuracy after {name}: {accuracy:.2%}, in {seconds:.0f} s", flush=True)
        torch.save(module.state_dict(), arguments.output / f"resnet18-{name.lower()}.pt")


if __name__ == "__main__":
    main()
