"""int8 beside ONNX Runtime, and bfloat16 beside float32: `python -m benchmarks.narrow [PART]`.

Everything runs on one thread, and the sides take turns. A time is the median of its rounds.
"""

import argparse
import logging
import statistics
import tempfile

import numpy as np

import dunnock as dn
from benchmarks.published.cases import SQUARED_ERROR, groups
from benchmarks.published.modules import inputs_of, module_of
from benchmarks.published.prepare import prepared
from benchmarks.timing import duration, medians, print_header, print_row

INT8 = "ds-cnn-1", "mobilenet-1", "tcn-1", "resnet-18-1", "encoder-1"
BFLOAT16 = "gpt-char", "autoencoder", "unet"


def workloads(group, names):
    return [each for each in groups(0)[group] if each.name in names]


def runtime_call(path, x, saturating=True):
    """Without VNNI, its quickest int8 sums saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(not saturating)))
    session, feed = onnxruntime.InferenceSession(path, options), {"x": x}
    return lambda: session.run(None, feed)[0]


def int8_calls(path, batches):
    """Our float32 and int8, and then ONNX Runtime's, from one file and one calibration."""
    from benchmarks.narrow.runtime import quantized_by_runtime

    model, x = dn.load(path), batches[0]
    quantized = model.quantize(np.concatenate(batches))
    their_file, in_float = quantized_by_runtime(path, batches), runtime_call(path, x)

    def error(y):
        return np.linalg.norm(y - in_float()) / np.linalg.norm(in_float())

    # A deep, untrained network magnifies any rounding, theirs too.
    ours = error(quantized.predict(x))
    if ours > 0.05 and ours > 1.5 * error(runtime_call(their_file, x, saturating=False)()):
        raise SystemExit(f"On {path}, int8 is off by {ours:.1%}: far more than ONNX Runtime's.")
    their_int8 = runtime_call(their_file, x)
    return lambda: model.predict(x), lambda: quantized.predict(x), in_float, their_int8


def int8(folder):
    runtime = "ONNX Runtime's float32", "Its int8"
    print_header("Model", "float32", "int8", *runtime, "Ratio")
    for workload in workloads("inference", INT8):
        calls = int8_calls(prepared(workload, folder, None).model_file, inputs_of(workload, 4))
        times = medians(*calls)
        ratio = min(times[2:]) / times[1]
        print_row(workload.name, *map(duration, times), f"{ratio:.2f}x")
        yield ratio


def step_calls(workload):
    """A step with Adam: ours in float32 and bfloat16, then PyTorch's without and with autocast."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    [x], squared = inputs_of(workload, 1), workload.network in SQUARED_ERROR
    inputs, rng = torch.from_numpy(x), np.random.default_rng(1)
    shape = tuple(module_of(workload)(inputs).shape)
    y = (
        rng.standard_normal(shape, np.float32)
        if squared
        else rng.integers(shape[-1], size=shape[:-1])
    )

    def ours(precision):
        model = dn.from_torch(module_of(workload), inputs, precision=precision)
        loss = dn.losses.mse if squared else dn.losses.cross_entropy
        trainer = dn.Trainer(model, loss, dn.optim.adam(1e-3))
        return lambda: trainer.step(x, y)

    def theirs(autocast):
        layout = {"memory_format": torch.channels_last} if x.ndim == 4 else {}
        module, given, target = (
            module_of(workload).to(**layout),
            inputs.to(**layout),
            torch.tensor(y),
        )
        optimizer = torch.optim.Adam(module.parameters(), 1e-3, fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                output = module(given).float()
            if squared:
                functional.mse_loss(output, target).backward()
            else:
                functional.cross_entropy(output.flatten(0, -2), target.flatten()).backward()
            optimizer.step()

        return step

    return ours("float32"), ours("bfloat16"), theirs(False), theirs(True)


def bfloat16(folder):
    probe = dn.Model(dn.nn.Dense(64), dn.Input(64), precision="bfloat16")
    if "bfloat16" not in probe.explain():
        print("bfloat16 is not timed: this processor lacks the instructions.")
        return
    print_header("Model", "float32", "bfloat16", "Ratio", "PyTorch", "With autocast")
    for workload in workloads("training", BFLOAT16):
        times = medians(*step_calls(workload))
        cells, ratio = list(map(duration, times)), times[0] / times[1]
        print_row(workload.name, *cells[:2], f"{ratio:.2f}x", *cells[2:])
        yield ratio


def main():
    parts = int8, bfloat16
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("part", nargs="?", choices=[each.__name__ for each in parts])
    chosen = options.parse_args().part
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser has much advice.
    dn.set_threads(1)
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            if chosen in (None, part.__name__) and (ratios := list(part(folder))):
                print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x\n")


if __name__ == "__main__":
    main()
