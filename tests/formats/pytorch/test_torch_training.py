"""An imported module trains as PyTorch trains it, at any batch size, and goes back.

Most run on the evaluator; TORCH_ALL_NATIVE=1 compiles them all.
"""

import copy
import os

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn
from dunnock.graph import tree

# Each module, and the shape of one sample of each input. Ids are a tuple in a list.
KINDS = {
    "GPT": [[(6,)]],
    "Encoder": [[(6,)]],
    "ResNet": [(3, 8, 8)],
    "MobileNetV2": [(3, 8, 8)],
    "UNet": [(3, 4, 6)],
    "Tagger": [(5, 3)],
    "ActorCritic": [(5,)],
    "TemporalConvolutions": [(3, 7)],
    "Autoencoder": [(1, 4, 4)],
    "Recommender": [[()], (4, 3)],
}


@pytest.fixture
def torch():
    peer("torch").manual_seed(0)
    return peer("torch")


def build(kind):
    return getattr(peer("torch_modules"), kind)()


def batch(torch, shapes, size):
    return tuple(
        torch.randint(11, (size, *shape[0]))
        if isinstance(shape, list)
        else torch.randn(size, *shape)
        for shape in shapes
    )


def as_arrays(tensors):
    return tree.map(lambda x: x.detach().numpy(), tensors)


def fed(model, x):
    x = as_arrays(x)
    return dict(zip(model.inputs, x, strict=True)) if len(x) > 1 else x[0]


def squared_error(outputs, targets):
    pairs = zip(tree.leaves(outputs), tree.leaves(targets), strict=True)
    return sum(((y - target) ** 2).mean() for y, target in pairs)


@pytest.mark.parametrize("kind", KINDS)
def test_five_steps_follow_pytorch(torch, kind):
    module = build(kind)
    backend = (
        "native"
        if kind in ("ResNet", "ActorCritic") or os.environ.get("TORCH_ALL_NATIVE")
        else "numpy"
    )
    fresh = copy.deepcopy(module)
    model = dn.from_torch(module, batch(torch, KINDS[kind], 1), backend=backend)
    names = {name for name, _ in module.named_parameters()}
    assert names <= set(model.get_weights()) <= set(module.state_dict())

    trainer = dn.Trainer(model, squared_error, dn.optim.sgd(0.02, momentum=0.9))
    optimizer = torch.optim.SGD(module.parameters(), 0.02, momentum=0.9)
    for size in (4, 2, 7, 3, 5):
        x = batch(torch, KINDS[kind], size)
        outputs = module(*x)
        targets = tree.map(torch.randn_like, outputs)
        optimizer.zero_grad()
        (loss := squared_error(outputs, targets)).backward()
        optimizer.step()
        assert trainer.step(fed(model, x), as_arrays(targets)) == pytest.approx(loss.item(), 1e-4)

    x = batch(torch, KINDS[kind], 1)
    expected = as_arrays(module.eval()(*x))
    assert_close(model.predict(fed(model, x)), expected, 1e-4)
    assert_close(as_arrays(dn.to_torch(model, fresh).eval()(*x)), expected, 1e-4)


@pytest.mark.parametrize(
    ("kind", "axis"), [("GPT", 1), ("Encoder", 1), ("Tagger", 1), ("TemporalConvolutions", 2)]
)
def test_each_sequence_is_computed_as_if_alone(torch, kind, axis):
    module, [shape] = build(kind).eval(), KINDS[kind]
    model = dn.from_torch(module, batch(torch, [shape], 1), time_axis=axis, backend="numpy")
    alone = [torch.cat(2 * batch(torch, [shape], 1), axis).narrow(axis, 0, n) for n in (9, 1, 4)]
    expected = [as_arrays(module(x)) for x in alone]
    if expected[0].ndim > 2:
        expected = [np.moveaxis(y[0], axis - 1, 0) for y in expected]
    sequences = [np.moveaxis(x[0].numpy(), axis - 1, 0) for x in alone]
    assert_close(model.predict(sequences), np.concatenate(expected))
    if kind in ("GPT", "TemporalConvolutions"):
        stream = model.stream()
        assert_close(np.stack([stream(step) for step in sequences[0]]), expected[0])
