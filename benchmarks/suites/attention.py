"""Attention beside PyTorch, and a window's growth."""

import tracemalloc

import numpy as np
import torch
from torch.nn import functional

import dunnock as dn
from benchmarks.timing import duration, medians, print_header, print_row
from dunnock import nn

HEADS, CLASSES, TOKENS = 4, 65, 200
rng = np.random.default_rng(0)


class TorchBlocks:
    """The same blocks on a copy of a model's weights. `attend(layer, qkv)` varies."""

    def __init__(self, model, layers):
        self.weights = {n: torch.tensor(w.T.copy()) for n, w in model.get_weights().items()}
        for layer, part in ((layer, part) for layer in layers for part in ("weight", "bias")):
            names = (f"{layer}.attention.{each}.{part}" for each in ("query", "key", "value"))
            self.weights[f"{layer}.qkv.{part}"] = torch.cat([*map(self.weights.pop, names)])
        pairs = (name.removesuffix(".bias") for name in self.weights if name.endswith(".bias"))
        self.pairs = {n: (self.weights[f"{n}.weight"], self.weights[f"{n}.bias"]) for n in pairs}
        self.layers = layers

    def dense(self, name, x):
        return functional.linear(x, *self.pairs[name])

    def norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], *self.pairs[name])

    def __call__(self, x, attend):
        for n in self.layers:
            qkv = self.dense(f"{n}.qkv", self.norm(f"{n}.attention_norm", x))
            y = attend(n, qkv.unflatten(-1, (3, HEADS, -1)))
            x = x + self.dense(f"{n}.attention.output", y)
            hidden = self.dense(f"{n}.up", self.norm(f"{n}.feed_forward_norm", x))
            x = x + self.dense(f"{n}.down", functional.gelu(hidden))
        return x


def attended(qkv, mask=None):
    """(samples, time, 3, heads, size) -> (samples, time, features)"""
    y = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), attn_mask=mask)
    return y.transpose(1, 2).flatten(2)


def padded_form(blocks, sequences, groups):
    """The mean of each sequence's outputs, padded with those of like length and masked."""
    order, parts = np.argsort([len(each) for each in sequences]), []
    for group in np.array_split(order, groups):
        lengths = torch.tensor([len(sequences[n]) for n in group])[:, None]
        x = torch.nn.utils.rnn.pad_sequence([sequences[n] for n in group], batch_first=True)
        real = torch.arange(x.shape[1]) < lengths
        parts.append((x, real[:, None, None], (real / lengths)[:, None]))

    def pooled(x, mask, shares):
        return (shares @ blocks(x, lambda _, qkv: attended(qkv, mask)))[:, 0]

    return lambda: torch.cat([pooled(*part) for part in parts])[order.argsort()]


def packed_form(blocks, sequences):
    """The same with no padding: the steps end to end, and attention a sequence at a time."""
    x, lengths = torch.cat(sequences), [len(each) for each in sequences]
    shares = torch.block_diag(*(torch.full((1, n), 1 / n) for n in lengths))

    def attend(_, qkv):
        return torch.cat([attended(each)[0] for each in qkv[None].split(lengths, 1)])

    return lambda: shares @ blocks(x, attend)


def encoder():
    x = [rng.standard_normal((n, 64), np.float32) for n in rng.integers(10, 201, 32)]
    y, ragged = rng.integers(0, 10, 32), dn.Ragged(x)
    layers = [nn.TransformerBlock(HEADS, 256) for _ in range(2)]
    net = nn.Sequential(*layers, nn.MeanOverTime(), nn.Dense(10))
    model = dn.Model(net, dn.Input(64, sequence=True), seed=0)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam())
    expected = trainer.evaluate(ragged, y)["loss"]

    def their_step(form, *options):
        blocks = TorchBlocks(model, "01")
        pooled = form(blocks, [*map(torch.from_numpy, x)], *options)
        weights = [weight.requires_grad_() for weight in blocks.weights.values()]
        optimizer = torch.optim.Adam(weights, fused=True)

        def step():
            optimizer.zero_grad()
            loss = functional.cross_entropy(blocks.dense("3", pooled()), torch.from_numpy(y))
            loss.backward()
            optimizer.step()
            return loss.item()

        np.testing.assert_allclose(step(), expected, rtol=1e-4)
        return step

    forms = {
        "padded, with a mask": their_step(padded_form, 1),
        "padded in four groups by length": their_step(padded_form, 4),
        "packed, attending to one sequence at a time": their_step(packed_form),
    }
    ours, *theirs = medians(lambda: trainer.step(ragged, y), *forms.values())
    for form, seconds in zip(forms, theirs, strict=True):
        row("A step of the encoder", form, ours, seconds)


def writing():
    class Writer(nn.Sequential):
        def forward(self, ids):
            x = self.layers[0](ids) + self.layers[1](dn.times(ids))
            for layer in self.layers[2:]:
                x = layer(x)
            return x

    layers = [nn.TransformerBlock(HEADS, 512, causal=True) for _ in range(4)]
    tables = nn.Embedding(CLASSES, 128), nn.Embedding(TOKENS, 128)
    net = Writer(*tables, *layers, nn.LayerNorm(), nn.Dense(CLASSES))
    model = dn.Model(net, dn.Input((), dtype="int32", sequence=True), seed=0)
    stream, blocks = model.stream(), TorchBlocks(model, "2345")
    tokens, positions = (blocks.weights[f"{n}.weight"].T.contiguous() for n in "01")
    caches = {layer: torch.empty(2, 1, HEADS, TOKENS, 128 // HEADS) for layer in blocks.layers}

    def ours():
        stream.reset()
        return stream.generate([0], TOKENS, temperature=0).tolist()

    @torch.inference_mode()
    def theirs():
        def attend(layer, qkv):
            seen = caches[layer][:, :, :, : len(ids)]
            seen[:, 0, :, -1] = qkv[0, 1:]
            query = qkv[:, 0, :, None]
            return functional.scaled_dot_product_attention(query, *seen).reshape(1, -1)

        ids = [0]
        for step in range(TOKENS):
            x = blocks((tokens[ids[-1]] + positions[step])[None], attend)
            ids.append(int(blocks.dense("7", blocks.norm("6", x)).argmax()))
        return ids[1:]

    assert ours() == theirs()
    row(f"Writing {TOKENS} tokens", "its own cache", *medians(ours, theirs))


def row(work, form, ours, theirs):
    print_row(work, form, duration(ours), duration(theirs), f"{theirs / ours:.2f}")


def windowed_step(length):
    """A training step on one sequence, and the memory that a trainer takes for it."""
    model = dn.Model(nn.TransformerBlock(HEADS, 256, window=64), dn.Input(64, sequence=True))
    # Trainers of one model would share their scratch memory.
    trainer, twin = (dn.Trainer(x, dn.losses.mse, dn.optim.adam()) for x in (model, model.copy()))
    x = dn.Ragged([rng.standard_normal((length, 64), np.float32)])
    twin.step(x, x)  # Compiles, which is not a step's memory.
    tracemalloc.start()
    trainer.step(x, x)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return (lambda: trainer.step(x, x)), memory


def window():
    steps, memories = zip(*map(windowed_step, (1_000, 10_000)), strict=True)
    times = medians(*steps)
    print_header("A step with a window of 64", "1,000 steps", "10,000 steps", "Ratio")
    print_row("Time", *map(duration, times), f"{times[1] / times[0]:.1f}")
    sizes = (f"{memory / 1e6:.1f} MB" for memory in memories)
    print_row("Memory", *sizes, f"{memories[1] / memories[0]:.1f}")


def main(threads=1):
    dn.set_threads(threads)
    torch.set_num_threads(threads)
    print_header("Work", "PyTorch's form", "dunnock", "PyTorch", "Ratio")
    encoder()
    writing()
    print()
    window()
