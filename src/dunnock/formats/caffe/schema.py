"""The part of Caffe's schema that we implement. The parser refuses any other field by name."""

from __future__ import annotations

import functools
from typing import Any

from dunnock.graph.types import require
from dunnock.system.extras import optional
from dunnock.system.files import PathLike

MAXIMUM_TEXT = 2**20  # Bytes.

Message = Any

_ENUMS = {
    "Phase": "TRAIN TEST",
    "Engine": "DEFAULT CAFFE CUDNN",
    "Operation": "PROD SUM MAX",
    "Pool": "MAX AVE",
    "Rounding": "CEIL FLOOR",
    "Fan": "FAN_IN FAN_OUT AVERAGE",
    "Device": "CPU GPU",
    "Snapshot": "HDF5 BINARYPROTO",
    "Sharing": "STRICT PERMISSIVE",
    "Method": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM",
}

# Each field is `name:type`, then `[]` if it repeats or `=default`. The text format needs no field
# numbers, so ours are arbitrary.
_WEIGHTED = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler"
_WINDOW = " ".join(f"{stem}_{axis}:uint32" for stem in ("kernel", "stride", "pad") for axis in "hw")
_MESSAGES = {
    "Shape": "dim:int64[]",
    "Filler": """type:string=constant value:double min:double max:double=1 mean:double std:double=1
        variance_norm:Fan""",
    "Rule": "phase:Phase",
    "State": "phase:Phase level:int32 stage:string[]",
    "Parameter": "name:string share_mode:Sharing lr_mult:double=1 decay_mult:double=1",
    "Input": "shape:Shape[]",
    "MemoryData": "batch_size:uint32 channels:uint32 height:uint32 width:uint32 label_size:uint32",
    "InnerProduct": f"{_WEIGHTED} axis:int32=1 transpose:bool",
    "Convolution": f"""{_WEIGHTED} {_WINDOW} kernel_size:uint32[] stride:uint32[] pad:uint32[]
        dilation:uint32[] group:uint32=1 engine:Engine force_nd_im2col:bool""",
    "Pooling": f"""{_WINDOW} kernel_size:uint32[] stride:uint32[] pad:uint32[] pool:Pool
        global_pooling:bool round_mode:Rounding engine:Engine""",
    "ReLU": "negative_slope:double engine:Engine",
    "Activation": "engine:Engine",
    "Softmax": "axis:int32=1 engine:Engine",
    "Dropout": "dropout_ratio:double=0.5",
    "Concat": "axis:int32=1 concat_dim:uint32",
    "Slice": "axis:int32=1 slice_dim:uint32 slice_point:uint32[]",
    "Flatten": "axis:int32=1 end_axis:int32=-1",
    "Reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "Tile": "axis:int32=1 tiles:int32",
    "Eltwise": "operation:Operation=SUM coeff:double[] stable_prod_grad:bool",
    "Layer": """name:string type:string bottom:string[] top:string[] include:Rule[] exclude:Rule[]
        param:Parameter[] loss_weight:double[] input_param:Input memory_data_param:MemoryData
        inner_product_param:InnerProduct convolution_param:Convolution pooling_param:Pooling
        relu_param:ReLU tanh_param:Activation sigmoid_param:Activation softmax_param:Softmax
        dropout_param:Dropout concat_param:Concat slice_param:Slice flatten_param:Flatten
        reshape_param:Reshape tile_param:Tile eltwise_param:Eltwise""",
    "Net": """name:string input:string[] input_dim:int64[] input_shape:Shape[] layer:Layer[]
        state:State force_backward:bool debug_info:bool""",
    # From `net` on, the fields control running and logging, and don't affect an update.
    "Solver": """type:string=SGD solver_type:Method base_lr:double lr_policy:string gamma:double
        power:double stepsize:int64 stepvalue:int64[] max_iter:int64 momentum:double
        momentum2:double=0.999 rms_decay:double=0.99 delta:double=1e-8 weight_decay:double
        regularization_type:string=L2 clip_gradients:double=-1 iter_size:int32=1
        net:string train_net:string test_net:string[] net_param:Net train_net_param:Net
        test_net_param:Net[] train_state:State test_state:State[] weights:string[]
        test_iter:int32[] test_interval:int32
        test_initialization:bool test_compute_loss:bool display:int32 average_loss:int32
        snapshot:int32 snapshot_prefix:string snapshot_diff:bool snapshot_format:Snapshot
        snapshot_after_train:bool solver_mode:Device device_id:int32 random_seed:int64
        debug_info:bool layer_wise_reduce:bool""",
}


def _protobuf(module: str) -> Any:
    return optional(f"google.protobuf.{module}", extra="caffe")


@functools.cache
def _pool() -> Any:
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="caffe.proto", package="caffe")
    for name, words in _ENUMS.items():
        values = [{"name": word, "number": number} for number, word in enumerate(words.split())]
        # Each has a scope of its own, because two of them have a MAX.
        file.message_type.add(name=name).enum_type.add(name="Word", value=values)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, spelled in enumerate(fields.split(), 1):
            key, _, rest = spelled.partition(":")
            kind, _, default = rest.removesuffix("[]").partition("=")
            family = "enum" if kind in _ENUMS else "message" if kind in _MESSAGES else None
            type_name = f".caffe.{kind}.Word" if kind in _ENUMS else f".caffe.{kind}"
            message.field.add(
                name=key,
                number=number,
                label="LABEL_REPEATED" if rest.endswith("[]") else "LABEL_OPTIONAL",
                type=f"TYPE_{(family or kind).upper()}",
                type_name=type_name if family else None,
                default_value=default or None,
            )
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return pool


def read_text(path: PathLike) -> str:
    with open(path, "rb") as file:
        contents = file.read(MAXIMUM_TEXT + 1)
    require(len(contents) <= MAXIMUM_TEXT, f"It is longer than {MAXIMUM_TEXT:,} bytes.")
    return contents.decode("utf-8-sig")


def parse(text: str, kind: str) -> Message:
    """A "Net" or a "Solver"."""
    descriptor = _pool().FindMessageTypeByName(f"caffe.{kind}")
    text_format = _protobuf("text_format")
    try:
        return text_format.Parse(text, _protobuf("message_factory").GetMessageClass(descriptor)())
    except text_format.ParseError as error:
        cause = str(error)  # It can quote a whole line.
        cause = cause if len(cause) < 400 else f"{cause[:150]} ... {cause[-200:]}"
        raise ValueError(f"It is malformed, or has a setting that we lack: {cause}") from None


def enum_name(message: Message, field: str) -> str:
    """An enumerated field, as the file spells it."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)
