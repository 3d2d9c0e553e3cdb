"""Resize and Upsample. Coordinates are float32, so that ties round as in ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value
from dunnock.graph.types import Array, Steps, require
from dunnock.ops import arithmetic, images, indexing, leaves, sequences, shapes

_HALF = np.float32(0.5)

# ONNX's coordinate transformations: the input coordinate of each output coordinate `x`.
_TRANSFORMATIONS: dict[str, Callable[..., Array]] = {
    "half_pixel": lambda x, scale, old, new: (x + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda x, scale, old, new: ((x + _HALF) / scale - _HALF) * (new > 1),
    "half_pixel_symmetric": lambda x, scale, old, new: (
        old * _HALF * (1 - new / (scale * old)) + (x + _HALF) / scale - _HALF
    ),
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + _HALF) / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - _HALF),
    "round_prefer_ceil": lambda places: np.floor(places + _HALF),
    "floor": np.floor,
    "ceil": np.ceil,
}
# The transformations and roundings with which an integer scale just repeats each element.
_REPEATING = (
    ("asymmetric", _ROUNDINGS["floor"]),
    ("half_pixel", _ROUNDINGS["round_prefer_floor"]),
    ("half_pixel", _ROUNDINGS["round_prefer_ceil"]),
)


def nearest(x: Value, axis: int, places: Array) -> Value:
    """The elements at the integer coordinates `places`, which are clamped to the axis."""
    old, position = x.extent(axis), x.position(axis)
    places = places.clip(0, old - 1).astype("int64")
    if np.array_equal(places, np.arange(old).repeat(len(places) // old)):
        return x.with_tensor(shapes.repeat(x.tensor, len(places) // old, position))
    return x.with_tensor(indexing.take_known(x.tensor, places, position))


def repeated_steps(x: Value, scale: float) -> Value:
    require(
        scale == int(scale) > 0,
        "The dynamic time axis can only be repeated a whole number of times.",
    )
    longer = sequences.layout_of(x.tensor).resized(int(scale), 0, 1)
    return x.with_tensor(sequences.take_steps(x.tensor, leaves.Times(longer)() // int(scale)))


def _resize(call: OpCall) -> Value:
    x, modern = call.x, call.context.opset >= 11
    mode = call.choice("mode", "nearest", "linear", "bilinear", "cubic")
    require(mode == "nearest" or x.tensor.is_float, "Only floats can be interpolated.")
    origin = "asymmetric"
    if modern:
        origin = call.choice(
            "coordinate_transformation_mode", *_TRANSFORMATIONS, "tf_crop_and_resize"
        )
    rounding = _ROUNDINGS[call.choice("nearest_mode", *_ROUNDINGS)]
    cubic = functools.partial(images.cubic, a=call.get("cubic_coeff_a", -0.75))
    kernel: images.Filter = cubic if mode == "cubic" else images.linear
    antialias, inside = call.get("antialias", 0), bool(call.get("exclude_outside", 0))
    beyond, axes = call.get("extrapolation_value", 0.0), call.get("axes", range(x.ndim))
    cropped = origin == "tf_crop_and_resize"
    region = np.array(call.numbers(1) if cropped else [0] * len(axes) + [1] * len(axes), "float32")

    outside = []
    for axis, (new, scale), (start, end) in zip(
        map(x.axis, axes), _sizes(call, axes), region.reshape(2, -1).T, strict=True
    ):
        if scale == 1 and (start, end) == (0, 1):
            continue
        if axis == x.time:
            repeats = not modern or (origin, rounding) in _REPEATING
            require(mode == "nearest" and repeats, "It interpolates along dynamic time.")
            x = repeated_steps(x, float(scale))
            continue
        old = x.extent(axis)
        call.context.spend(4 * new + 4 * old * antialias)
        places = np.arange(new, dtype="float32")
        if cropped:
            along = places * (end - start) * (old - 1) / max(new - 1, 1)
            places = (
                start * (old - 1) + along if new > 1 else places + (start + end) * (old - 1) / 2
            )
            outside.append((axis, (places < 0) | (places > old - 1)))
        else:
            places = _TRANSFORMATIONS[origin](places, scale, old, new)
        if mode == "nearest":
            x = nearest(
                x, axis, (rounding if modern else np.ceil if scale < 1 else np.floor)(places)
            )
        else:
            blur = max(1 / float(scale), 1) if antialias else 1
            position, places = x.position(axis), places.astype(float)
            x = x.with_tensor(
                images.resample(x.tensor, position, places, kernel, blur, inside=inside)
            )
    for axis, mask in outside:
        mask = mask.reshape(-1, *(1,) * (x.tensor.ndim - 1 - x.position(axis)))
        x = x.with_tensor(arithmetic.where(mask, beyond, x.tensor).astype(x.dtype))
    return x


def _sizes(call: OpCall, axes: list[int]) -> list[tuple[int, np.float32]]:
    """The new extent and the scale of each axis. The extent means nothing for the batch or time."""
    x, size = call.x, call.context.batch_size
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    olds = [x.shape[axis] for axis in axes]
    fixed = [np.float32(old if isinstance(old, int) else 1) for old in olds]
    if not call.has(3):
        scales = np.array(call.numbers(1 + (call.context.opset >= 11), "scales"), "float32")
        require(((scales > 0) & (scales < 2**31)).all(), f"It can't scale by {scales.tolist()}.")
        return [(int(old * scale), scale) for old, scale in zip(fixed, scales, strict=True)]
    found = []
    for axis, old, new in zip(axes, olds, call.extents(3), strict=True):
        if new == old or (x.axis(axis) == x.batch and new == size):
            found.append((new if isinstance(new, int) else 1, np.float32(1)))
        elif isinstance(new, Steps) and isinstance(old, Steps) and new.resizes:
            require(new == old.resized(new.resizes[-1][0], 0, 1), "It interpolates along time.")
            found.append((1, np.float32(new.resizes[-1][0])))
        else:
            found.append((new, np.float32(new) / np.float32(x.extent(axis))))
    if policy == "stretch":
        return found
    scale = (min if policy == "not_larger" else max)(scale for _, scale in found)
    return [(int(old * scale + _HALF), scale) for old in fixed]


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
