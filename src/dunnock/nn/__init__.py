"""Layers: descriptions of networks, whose weights a `dn.Model` owns."""

from dunnock.nn import init
from dunnock.nn.cells import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from dunnock.nn.layer import Layer
from dunnock.nn.normalization import BatchNorm, LayerNorm, Standardize
from dunnock.nn.plain import (
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GaussianNoise,
    Rescale,
    Residual,
    Sequential,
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

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Cell",
    "Dense",
    "Dropout",
    "Embedding",
    "Final",
    "Flatten",
    "GRUCell",
    "GaussianNoise",
    "LSTMCell",
    "Last",
    "Layer",
    "LayerNorm",
    "MaxOverTime",
    "MeanOverTime",
    "RNNCell",
    "Recurrent",
    "Rescale",
    "Residual",
    "Reverse",
    "Sequential",
    "Standardize",
    "SumOverTime",
    "init",
]
