"""What int8 and bfloat16 cost in accuracy: `python -m benchmarks.narrow.accuracy [PART...]`.

The models train for a few epochs only, and are kept in --output for the next run.
"""

import argparse
import math
import os
import sys
from pathlib import Path

import numpy as np

import dunnock as dn
from benchmarks.timing import print_header, print_row
from dunnock import nn
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.runtime.native import llvm

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import data
import gpt
import mnist

CALIBRATION, BATCH = 256, 64


def separable_network():
    def normalised(*shape, **options):
        return nn.Conv2d(*shape, bias=False, **options), nn.BatchNorm(), dn.relu

    layers = normalised(32, 3, stride=2, padding=1)
    for inputs, filters, stride in [(32, 64, 1), (64, 64, 2), (64, 128, 1)]:
        layers += normalised(inputs, 3, stride=stride, padding=1, groups=inputs)
        layers += normalised(filters, 1)
    first = nn.Rescale(0, 1 / 255), lambda x: x[..., None]
    return nn.Sequential(*first, *layers, nn.GlobalAveragePool2d(), nn.Dense(10))


def trained(path, net, x, y, optimizer, epochs, precision=None):
    if not path.exists():
        model = dn.Model(net, dn.Input(x.shape[1:]), seed=0, precision=precision)
        trainer = dn.Trainer(model, dn.losses.cross_entropy, optimizer)
        trainer.fit(x, y, epochs=epochs, batch_size=BATCH, progress=False)
        model.save(path)
    return dn.load(path)


def on_digits(arguments, name, net):
    x, y = data.mnist(arguments.data, "train")
    rate = dn.optim.step_decay(2e-3, [len(x) * 3 // 4 // BATCH])
    model = trained(arguments.output / f"{name}.safetensors", net, x, y, dn.optim.adam(rate), 1)
    return model, x, *data.mnist(arguments.data, "t10k")


def on_photographs(arguments, precision="float32", epochs=6):
    """The ResNet example, with a shorter schedule of the same shape."""
    x, y, _ = data.cifar10(arguments.data, "train-1", "train-2")
    net = nn.Sequential(nn.RandomCrop(4), nn.RandomFlip(), nn.Standardize(x), nn.resnet(20))
    steps = epochs * math.ceil(len(x) / BATCH)
    rate = dn.optim.step_decay(0.1, [steps * 13 // 20, steps * 17 // 20])
    optimizer = dn.optim.sgd(rate, momentum=0.9, nesterov=True, weight_decay=5e-4)
    path = arguments.output / f"resnet-20-{precision}.safetensors"
    model = trained(path, net, x, y, optimizer, epochs, precision)
    return model, x, *data.cifar10(arguments.data, "test")[:2]


def runtime_outputs(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    name, parts = session.get_inputs()[0].name, np.array_split(x, -(-len(x) // 50))
    return np.concatenate([session.run(None, {name: p.astype("float32")})[0] for p in parts])


def same_class(scores, labels):
    return f"{np.mean(scores.argmax(1) == labels):.2%}"


def int8(arguments):
    print_header("Model", "float32", "int8", "ONNX Runtime gives our class", "File, over float's")
    for name, (model, x, x_test, y_test) in {
        "MNIST CNN": on_digits(arguments, "cnn", mnist.network(True)),
        "MNIST, depthwise-separable": on_digits(arguments, "separable", separable_network()),
        "ResNet-20": on_photographs(arguments),
    }.items():
        quantized = model.quantize(x[:CALIBRATION])
        paths = [arguments.output / f for f in ("a.safetensors", "b.safetensors", "int8.onnx")]
        for each, path in zip((model, quantized, quantized), paths, strict=True):
            each.save(path)
        ours, theirs = quantized.predict(x_test), runtime_outputs(paths[2], x_test)
        accuracies = same_class(model.predict(x_test), y_test), same_class(ours, y_test)
        share = paths[1].stat().st_size / paths[0].stat().st_size
        print_row(name, *accuracies, same_class(theirs, ours.argmax(1)), f"{share:.3f}")


def pretrained(arguments):
    """How often timm's ResNet-18 keeps its float top class, on enlarged CIFAR-10 photographs."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.narrow.runtime import quantized_by_runtime
    from benchmarks.published.modules import resnet18

    module = resnet18(64, 224).eval()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    names = {"conv1": "0", "bn1": "1", "fc": "14"}
    parts = {"conv1": "body.0", "bn1": "body.1", "conv2": "body.3", "bn2": "body.4"}
    parts |= {"downsample.0": "shortcut.0", "downsample.1": "shortcut.1"}
    for block in range(8):
        prefix = f"layer{block // 2 + 1}.{block % 2}"
        names |= {f"{prefix}.{old}": f"{block + 4}.{new}" for old, new in parts.items()}
    split = {key: key.rsplit(".", 1) for key in weights}
    module.load_state_dict({f"{names[a]}.{b}": weights[key] for key, (a, b) in split.items()})

    images = data.cifar10(arguments.data, "test")[0][:500] / 255
    x = torch.from_numpy((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    x = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), 224, mode="bicubic").contiguous()
    path, batch = arguments.output / "resnet18.onnx", ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        module, (x[:2],), path, dynamic_shapes=batch, external_data=False, verbose=False
    )
    calibration, x = x[:100].numpy(), x[100:].numpy()
    model = dn.load(path)
    top, ours = model.predict(x).argmax(1), model.quantize(calibration)
    theirs = runtime_outputs(quantized_by_runtime(path, calibration[:, None]), x)
    print_header("Model", "Keeps its class under ours", "Under ONNX Runtime's quantiser")
    print_row("timm/resnet18.a1_in1k", same_class(ours.predict(x), top), same_class(theirs, top))


def gpt_loss(arguments, precision, steps=2000):
    """The GPT example's whole run, and its loss on the last tenth of the text."""
    text = data.shakespeare(arguments.data)
    letters, ids = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(ids, [int(0.9 * len(ids))])
    declared = dn.Input((), dtype="int32", sequence=True)
    model = dn.Model(gpt.GPT(len(letters)), declared, seed=0, precision=precision)
    trainer, rng = gpt.trainer_for(model, steps), np.random.default_rng(0)
    for _ in range(steps):
        trainer.step(*gpt.passages(train, rng.integers(len(train) - gpt.CONTEXT, size=gpt.BATCH)))
    starts = np.arange(0, len(held_out) - gpt.CONTEXT, gpt.CONTEXT)
    return trainer.evaluate(*gpt.passages(held_out, starts))["loss"]


def bfloat16(arguments):
    if not instructions.for_bfloat16(llvm.host()):  # The portable form rounds alike, but slowly.
        instructions.for_bfloat16 = lambda _: instructions.PORTABLE_BFLOAT16
        os.environ["DUNNOCK_CACHE"] = str(arguments.output / "portable-bfloat16")
    print_header("Precision", "ResNet-20's accuracy", "The GPT's loss")
    for precision in ("float32", "bfloat16"):
        model, _, x_test, y_test = on_photographs(arguments, precision)
        accuracy = same_class(model.predict(x_test), y_test)
        print_row(precision, accuracy, f"{gpt_loss(arguments, precision):.3f}")


def main():
    parts = {each.__name__: each for each in (int8, pretrained, bfloat16)}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    options.add_argument("--data", type=Path)
    options.add_argument("--output", type=Path, default=Path("runs"))
    arguments = data.parse(options)
    for name in arguments.parts or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
