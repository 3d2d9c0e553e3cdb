"""Layers: descriptions of networks, whose weights a `dn.Model` owns."""

from dunnock.network.names import NumberedName
from dunnock.nn import init
from dunnock.nn.attention import Attention, TransformerBlock, _AsWideAsGiven
from dunnock.nn.augmentation import RandomCrop, RandomFlip
from dunnock.nn.basic import (
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Frozen,
    GaussianNoise,
    Rescale,
    Residual,
    Sequential,
)
from dunnock.nn.cells import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, _Projection
from dunnock.nn.convolutions import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from dunnock.nn.ensemble import Ensemble
from dunnock.nn.layer import Layer
from dunnock.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm, Standardize
from dunnock.nn.pooling import (
    AdaptiveAveragePool1d,
    AdaptiveAveragePool2d,
    AveragePool1d,
    AveragePool2d,
    GlobalAveragePool1d,
    GlobalAveragePool2d,
    GlobalMaxPool1d,
    GlobalMaxPool2d,
    MaxPool1d,
    MaxPool2d,
)
from dunnock.nn.recurrent import (
    Bidirectional,
    Cell,
    Final,
    Last,
    MaxOverTime,
    MeanOverTime,
    Recurrent,
    Reverse,
    SumOverTime,
)
from dunnock.nn.residual_networks import Block, resnet
from dunnock.nn.resizing import (
    ReflectPad1d,
    ReflectPad2d,
    Upsample1d,
    Upsample2d,
    ZeroPad1d,
    ZeroPad2d,
)
from dunnock.nn.spatial import _Window
from dunnock.nn.spectrogram import MelSpectrogram
from dunnock.ops.activations import relu
from dunnock.ops.arithmetic import tanh
from dunnock.system.pickling import publish

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAveragePool1d",
    "AdaptiveAveragePool2d",
    "Attention",
    "AveragePool1d",
    "AveragePool2d",
    "BatchNorm",
    "Bidirectional",
    "Cell",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Final",
    "Flatten",
    "Frozen",
    "GRUCell",
    "GaussianNoise",
    "GlobalAveragePool1d",
    "GlobalAveragePool2d",
    "GlobalMaxPool1d",
    "GlobalMaxPool2d",
    "GroupNorm",
    "LSTMCell",
    "Last",
    "Layer",
    "LayerNorm",
    "MaxOverTime",
    "MaxPool1d",
    "MaxPool2d",
    "MeanOverTime",
    "MelSpectrogram",
    "RMSNorm",
    "RNNCell",
    "RandomCrop",
    "RandomFlip",
    "Recurrent",
    "ReflectPad1d",
    "ReflectPad2d",
    "Rescale",
    "Residual",
    "Reverse",
    "Sequential",
    "Standardize",
    "SumOverTime",
    "TransformerBlock",
    "Upsample1d",
    "Upsample2d",
    "ZeroPad1d",
    "ZeroPad2d",
    "init",
    "resnet",
]


publish("dunnock.nn", globals(), _AsWideAsGiven, _Projection, _Window, Block, NumberedName)
# A layer that holds these may be pickled before `dunnock`'s lazy names have been published.
publish("dunnock", {}, relu, tanh)
