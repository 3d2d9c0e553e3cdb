"""What int8 and bfloat16 cost in accuracy.

The models train for a few epochs only, and are kept in --output for the next run.
"""

import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import dunnock as dn
from benchmarks import ROOT
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import chosen
from dunnock import nn
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.runtime.native import llvm

sys.path.append(str(ROOT / "examples"))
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


def on_digits(folders, name, net):
    x, y = data.mnist(folders.data, "train")
    rate = dn.optim.step_decay(2e-3, [len(x) * 3 // 4 // BATCH])
    model = trained(folders.output / f"{name}.safetensors", net, x, y, dn.optim.adam(rate), 1)
    return model, x, y, *data.mnist(folders.data, "t10k")


def on_photographs(folders, precision="float32", epochs=6):
    """The ResNet example, with a shorter schedule of the same shape."""
    x, y, _ = data.cifar10(folders.data, "train-1", "train-2")
    net = nn.Sequential(nn.RandomCrop(4), nn.RandomFlip(), nn.Standardize(x), nn.resnet(20))
    steps = epochs * math.ceil(len(x) / BATCH)
    rate = dn.optim.step_decay(0.1, [steps * 13 // 20, steps * 17 // 20])
    optimizer = dn.optim.sgd(rate, momentum=0.9, nesterov=True, weight_decay=5e-4)
    path = folders.output / f"resnet-20-{precision}.safetensors"
    model = trained(path, net, x, y, optimizer, epochs, precision)
    return model, x, y, *data.cifar10(folders.data, "test")[:2]


def runtime_outputs(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    name, parts = session.get_inputs()[0].name, np.array_split(x, -(-len(x) // 50))
    return np.concatenate([session.run(None, {name: p.astype("float32")})[0] for p in parts])


def same_class(scores, labels):
    return f"{np.mean(scores.argmax(1) == labels):.2%}"


def classifiers(folders):
    yield "MNIST CNN", *on_digits(folders, "cnn", mnist.network(True))
    yield "MNIST, depthwise-separable", *on_digits(folders, "separable", separable_network())
    yield "ResNet-20", *on_photographs(folders)


def int8(folders):
    print_header("Model", "float32", "int8", "ONNX Runtime gives our class", "File, over float's")
    for name, model, x, _, x_test, y_test in classifiers(folders):
        quantized = model.quantize(x[:CALIBRATION])
        paths = [folders.output / f for f in ("a.safetensors", "b.safetensors", "int8.onnx")]
        for each, path in zip((model, quantized, quantized), paths, strict=True):
            each.save(path)
        ours, theirs = quantized.predict(x_test), runtime_outputs(paths[2], x_test)
        accuracies = same_class(model.predict(x_test), y_test), same_class(ours, y_test)
        share = paths[1].stat().st_size / paths[0].stat().st_size
        print_row(name, *accuracies, same_class(theirs, ours.argmax(1)), f"{share:.3f}")


def widened(weights, link, channel, factor):
    """Weights in which one channel is larger, and the next product's weights undo that."""
    gain, bias, kernel = (weights[name].copy() for name in link)
    gain[..., channel] *= factor
    bias[channel] *= factor
    is_depthwise = kernel.shape[-2] == 1
    kernel.reshape(-1, len(bias), 1 if is_depthwise else kernel.shape[-1])[:, channel] /= factor
    return dict(zip(link, (gain, bias, kernel), strict=True))


def links(model, x):
    """The names (gain, bias, next kernel), wherever no residual sum joins two products."""
    weights, expected = model.get_weights(), model.predict(x)
    names = [name for name in weights if name.endswith(("weight", "bias"))]
    kernels = [number for number, name in enumerate(names) if weights[name].ndim > 1]
    for link in (names[number - 2 : number + 1] for number in kernels[1:]):
        if weights[link[2]].size % len(weights[link[1]]) == 0:
            model.set_weights(widened(weights, link, slice(None), 2))
            same = np.allclose(model.predict(x), expected, atol=1e-4)
            model.set_weights(weights)
            if same:
                yield link


def with_odd_channels(model, x, y):
    """Each link gets a dead channel whose next weights are huge, and one 1,000 times too wide."""
    found, weights = list(links(model, x[:8])), model.get_weights()
    for _, bias, _ in found:
        weights[bias][0] = -1000
    model.set_weights(weights)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(2e-4))
    trainer.fit(x[:6400], y[:6400], batch_size=BATCH, progress=False)  # To recover from the loss.
    for link in found:
        model.set_weights(widened(model.get_weights(), link, 1, 1000))
        kernel = link[2]
        model.set_weights({kernel: widened(model.get_weights(), link, 0, 1 / 1000)[kernel]})
    return model


def hostile(folders):
    """Wide and dead channels in each model, and three spikes in its calibration data."""
    print_header("Model", "float32", "int8", "Products in float")
    for name, plain, x, y, x_test, y_test in classifiers(folders):
        model, calibration = with_odd_channels(plain, x, y), x[:CALIBRATION].astype("float32")
        calibration.flat[np.random.default_rng(0).integers(calibration.size, size=3)] = 255_000
        quantized = model.quantize(calibration)
        accuracies = (same_class(each.predict(x_test), y_test) for each in (model, quantized))
        print_row(name, *accuracies, len(model.quantization_report(quantized, x[:8]).in_float))


def pretrained(folders):
    """How often timm's ResNet-18 keeps its float top class, on enlarged CIFAR-10 photographs."""
    import torch
    from finetune import ResNet18
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.suites.low_precision import BEST_FOR_X86, quantized_by_runtime

    module = ResNet18().eval()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = data.cifar10(folders.data, "test")[0][:500] / 255
    x = torch.from_numpy((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    x = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), 224, mode="bicubic").contiguous()
    path, batch = folders.output / "resnet18.onnx", ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        module, (x[:2],), path, dynamic_shapes=batch, external_data=False, verbose=False
    )
    calibration, x = x[:100].numpy(), x[100:].numpy()
    model = dn.load(path)
    top, ours = model.predict(x).argmax(1), model.quantize(calibration)
    outputs = [ours.predict(x)]
    for options in ({}, BEST_FOR_X86):
        outputs.append(
            runtime_outputs(quantized_by_runtime(path, calibration[:, None], options), x)
        )
    print_header(
        "Model", "Keeps its class", "Under ONNX Runtime's defaults", "By channel, in uint8"
    )
    print_row("timm/resnet18.a1_in1k", *(same_class(each, top) for each in outputs))


def gpt_loss(folders, precision, steps=2000):
    """The GPT example's whole run, and its loss on the last tenth of the text."""
    text = data.shakespeare(folders.data)
    letters, ids = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(ids, [int(0.9 * len(ids))])
    declared = dn.Input((), dtype="int32", sequence=True)
    model = dn.Model(gpt.GPT(len(letters)), declared, seed=0, precision=precision)
    trainer, rng = gpt.trainer_for(model, steps), np.random.default_rng(0)
    for _ in range(steps):
        trainer.step(*gpt.passages(train, rng.integers(len(train) - gpt.CONTEXT, size=gpt.BATCH)))
    starts = np.arange(0, len(held_out) - gpt.CONTEXT, gpt.CONTEXT)
    return trainer.evaluate(*gpt.passages(held_out, starts))["loss"]


def bfloat16(folders):
    if not instructions.for_bfloat16(llvm.host()):  # The portable form rounds alike, but slowly.
        instructions.for_bfloat16 = lambda _: instructions.PORTABLE_BFLOAT16
        os.environ["DUNNOCK_CACHE"] = str(folders.output / "portable-bfloat16")
    print_header("Precision", "ResNet-20's accuracy", "The GPT's loss")
    for precision in ("float32", "bfloat16"):
        model, *_, x_test, y_test = on_photographs(folders, precision)
        accuracy = same_class(model.predict(x_test), y_test)
        print_row(precision, accuracy, f"{gpt_loss(folders, precision):.3f}")


def main(*parts, data=None, output=Path("runs")):
    """A part is int8, hostile, pretrained or bfloat16. --data is a folder of data sets."""
    output.mkdir(parents=True, exist_ok=True)
    known = {"int8": int8, "hostile": hostile, "pretrained": pretrained, "bfloat16": bfloat16}
    for name in chosen(parts, known):
        known[name](SimpleNamespace(data=data, output=output))
