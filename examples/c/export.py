"""Trains a GRU to give the running mean of a signal, and exports it for main.c:

python export.py && cc main.c mean.o -o mean && echo 1 0 0 1 1 | ./mean
"""

import numpy as np

import dunnock as dn
from dunnock import nn

x = np.random.default_rng(0).integers(0, 2, (2000, 12, 1))
y = x.cumsum(1) / np.arange(1, 13)[:, None]
model = dn.Model(nn.Sequential(nn.GRU(16), nn.Dense(1)), dn.Input(1, sequence=True), seed=0)
dn.Trainer(model, dn.losses.mse, dn.optim.adam(0.01)).fit(x, y, epochs=10, progress=False)
model.export("mean.o", name="mean")
print(*model.predict_one([[1], [0], [0], [1], [1]]).ravel())
