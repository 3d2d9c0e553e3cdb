"""int8 beside ONNX Runtime, and bfloat16 beside float32.

Everything runs on one thread, and the sides take turns. A time is the median of its rounds.
"""

import functools
import logging
import statistics
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

import dunnock as dn
from benchmarks.published.modules import inputs_of, module_of
from benchmarks.published.prepare import prepared
from benchmarks.sides import dunnock_side, torch_side
from benchmarks.timing import duration, medians, print_header, print_row
from benchmarks.workloads import BY_NAME, chosen

INT8 = "ds-cnn-1", "mobilenet-1", "tcn-1", "resnet-18-1", "encoder-1"
BFLOAT16 = "gpt-char", "autoencoder", "unet"
BEST_FOR_X86 = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}


def quantized_by_runtime(path, batches, options=BEST_FOR_X86):
    """ONNX Runtime's own static int8 file."""
    folded, result = (Path(path).with_suffix(f".{step}.onnx") for step in ("folded", "int8"))
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    name = onnx.load(folded, load_external_data=False).graph.input[0].name
    feeds = ({name: batch} for batch in batches)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(folded, result, reader, **options)
    return result


def runtime_call(path, x, saturating=True):
    """Without VNNI, its quickest int8 sums saturate."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(not saturating)))
    session, feed = onnxruntime.InferenceSession(path, options), {"x": x}
    return lambda: session.run(None, feed)[0]


def int8_calls(path, batches):
    """Our float32 and int8, then ONNX Runtime's; and the weights that we left in float."""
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
    calls = lambda: model.predict(x), lambda: quantized.predict(x), in_float, their_int8
    return calls, model.quantization_report(quantized, x).in_float


def int8(folder):
    runtime = "ONNX Runtime's float32", "Its int8"
    print_header("Model", "float32", "int8", *runtime, "Ratio", "Products in float")
    for workload in map(BY_NAME.get, INT8):
        calls, kept = int8_calls(prepared(workload, folder).model_file, inputs_of(workload, 4))
        times = medians(*calls)
        ratio = min(times[2:]) / times[1]
        print_row(workload.name, *map(duration, times), f"{ratio:.2f}x", len(kept))
        yield ratio


def step_calls(workload):
    """A step with Adam: ours in float32 and bfloat16, then PyTorch's without and with autocast."""
    x, y = dunnock_side.data_of(workload)[0]

    def ours(precision):
        model = dn.from_torch(module_of(workload), torch.from_numpy(x), precision=precision)
        return functools.partial(dunnock_side.trainer_of(workload, model).step, x, y)

    def theirs(enabled):
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=enabled)
        problem = torch_side.module_loss(
            workload, wrap=lambda net: autocast(lambda x: net(x).float())
        )
        return functools.partial(torch_side.updater(*problem), 0)

    return ours("float32"), ours("bfloat16"), theirs(False), theirs(True)


def bfloat16(folder):
    probe = dn.Model(dn.nn.Dense(64), dn.Input(64), precision="bfloat16")
    if "bfloat16" not in probe.explain():
        print("bfloat16 is not timed: this processor lacks the instructions.")
        return
    print_header("Model", "float32", "bfloat16", "Ratio", "PyTorch", "With autocast")
    for workload in map(BY_NAME.get, BFLOAT16):
        times = medians(*step_calls(prepared(workload, folder)))
        cells, ratio = list(map(duration, times)), times[0] / times[1]
        print_row(workload.name, *cells[:2], f"{ratio:.2f}x", *cells[2:])
        yield ratio


def main(*parts):
    """A part is int8 or bfloat16."""
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser has much advice.
    dn.set_threads(1)
    torch.set_num_threads(1)
    known = {"int8": int8, "bfloat16": bfloat16}
    for name in chosen(parts, known):
        with tempfile.TemporaryDirectory() as folder:
            if ratios := list(known[name](folder)):
                print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x\n")
