"""Finds each paper's subject in the Cora citation graph, from 140 labelled ones.

This is Kipf and Welling's graph convolutional network (2017) with their settings, for which they
report 81.5%. The graph is one sample, with a sequence of nodes and a sequence of edges.
"""

import data
import numpy as np

import dunnock as dn
from dunnock import nn


def propagate(x, edges):
    """Each node's sum over itself and its neighbours, with every term divided by the square roots
    of both ends' degrees."""
    sources, targets = edges[:, 0], edges[:, 1]
    scale = (1 + dn.put_steps(1.0, targets, x))[:, None] ** -0.5
    x = scale * x
    return scale * (x + dn.put_steps(dn.take_steps(x, sources), targets, x))


def network(words, edges):
    x = nn.Dropout(0.5)(words / words.sum(-1, keepdims=True))
    x = dn.relu(propagate(nn.Dense(16, bias=False, name="first")(x), edges))
    return propagate(nn.Dense(7, bias=False)(nn.Dropout(0.5)(x)), edges)


def loss(logits, labels):
    return dn.losses.Masked(dn.losses.cross_entropy(logits, labels), labels >= 0)


def main():
    arguments = data.parse(data.parser(__doc__, epochs=200))
    cora = data.cora(arguments.data)
    graph = {
        "words": dn.Ragged([cora["words"].astype("float32")]),
        "edges": dn.Ragged([cora["edges"]]),
    }
    train, known = cora["train"][: arguments.limit], np.full(len(cora["labels"]), -1)
    known[train] = cora["labels"][train]

    inputs = {
        "words": dn.Input(1433, sequence=True),
        "edges": dn.Input(2, sequence=True, dtype="int32"),
    }
    model = dn.Model(network, inputs, seed=arguments.seed)
    decay = dn.losses.l2(5e-4 / 2, "first.weight")
    trainer = dn.Trainer(model, loss, dn.optim.adam(0.01), penalty=decay)
    for _ in range(arguments.epochs):
        trainer.step(graph, [known])
    right = model.predict(graph)[0].argmax(-1) == cora["labels"]
    print(f"Test accuracy: {right[cora['test']].mean():.2%}")


if __name__ == "__main__":
    main()
