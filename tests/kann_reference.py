"""KANN's file format and its way of running a graph, in NumPy, with nothing of dunnock's.

It works on whole batches and unrolls time, as KANN does. The golden files test it in turn.
"""

import struct
from dataclasses import dataclass

import numpy as np


@dataclass
class Node:
    op: int = 0
    operands: tuple = ()
    aux: tuple = ()
    shape: tuple = ()
    flags: int = 0
    role: int = 0
    label: int = 0
    pre: int = -1
    value: object = None


def leaves(nodes, flag):
    return [node for node in nodes if not node.operands and node.flags & flag]


def parse(contents):
    position = 4

    def take(layout):
        nonlocal position
        position += struct.calcsize("<" + layout)
        return struct.unpack(
            "<" + layout, contents[position - struct.calcsize("<" + layout) : position]
        )

    nodes = []
    for _ in range(*take("i")):
        label, role, flags, count = take("iIBi")
        node = Node(flags=flags, role=role, label=label)
        if count:
            node.op, *node.operands, node.pre, size = take(f"H{count}iii")
            node.aux = take(f"{size // 4}i")
        else:
            node.shape = take(f"{take('B')[0]}i")
        nodes.append(node)
    for node in leaves(nodes, 1) + leaves(nodes, 2):
        node.value = np.reshape(take(f"{int(np.prod(node.shape))}f"), node.shape)
    return nodes


def serialise(nodes):
    contents = b"KAN\x01" + struct.pack("<i", len(nodes))
    for node in nodes:
        contents += struct.pack("<iIBi", node.label, node.role, node.flags, len(node.operands))
        numbers = [*node.operands, node.pre, 4 * len(node.aux), *node.aux]
        if node.operands:
            contents += struct.pack(f"<H{len(numbers)}i", node.op, *numbers)
        else:
            contents += struct.pack(f"<B{len(node.shape)}i", len(node.shape), *node.shape)
    stored = leaves(nodes, 1) + leaves(nodes, 2)
    return contents + b"".join(np.asarray(node.value, "<f4").tobytes() for node in stored)


def slide(op, aux, a, kernel=None):
    if len(aux) == 4:
        kernel = None if kernel is None else kernel[:, :, None]
        return slide(op, (1, 1, 0, 0, *aux), a[:, :, None], kernel)[:, :, 0]
    kh, sh, ph, qh, kw, sw, pw, qw = aux
    height, width = a.shape[2:]
    rows, columns = (height + ph + qh - kh) // sh + 1, (width + pw + qw - kw) // sw + 1
    y = np.zeros((len(a), a.shape[1] if kernel is None else len(kernel), rows, columns))
    for i, j in np.ndindex(rows, columns):
        taps = []
        for u, v in np.ndindex(kh, kw):
            row, column = i * sh + u - ph, j * sw + (max(v - pw, 0) if kernel is None else v - pw)
            if 0 <= row < height and 0 <= column < width:
                tap = a[:, :, row, column]
                taps.append(tap if kernel is None else tap @ kernel[:, :, ~u, ~v].T * (u >= ph))
        y[:, :, i, j] = {17: np.max, 19: np.max, 28: np.mean}.get(op, np.sum)(taps, axis=0)
    return y


def divergence(u, v):
    return np.where(u > 0, u * np.log(np.maximum(u, 1e-30) / np.maximum(v, 1e-9)), 0)


def cost(op, a, b, weights=1):
    """It takes dunnock's tensors too."""
    if op == 13:
        return (weights * divergence(b, a)).sum(-1).mean()
    if op == 4:
        return (divergence(1 + b, 1 + a) + divergence(1 - b, 1 - a)).mean() / 2
    return (divergence(b, a) + divergence(1 - b, 1 - a) if op == 22 else (a - b) ** 2).mean()


def compute(node, values):
    a, b, op, aux = values[0], values[-1], node.op, node.aux
    if op in (1, 2, 23):
        assert a.size % b.size == 0
        return {1: np.add, 2: np.multiply, 23: np.subtract}[op](a, np.resize(b, a.shape))
    if op == 30 and aux:
        unknown = [axis for axis, n in enumerate(aux) if n <= 0]
        return a.reshape([a.shape[i] if i in unknown[:-1] else n or -1 for i, n in enumerate(aux)])
    if op == 3:
        shared = max(a.shape[-1], b.shape[-1])
        return a.reshape(-1, shared) @ b.reshape(-1, shared).T
    if op in (4, 13, 22, 29):
        return np.asarray(cost(op, *values))
    if op in (16, 17, 18, 19, 28):
        return slide(op, aux, *values)
    return {
        5: lambda: a * a,
        6: lambda: 1 / (1 + np.exp(-a)),
        7: lambda: np.tanh(a),
        8: lambda: np.maximum(a, 0),
        9: lambda: a.reshape(len(a), -1) @ b.reshape(len(b), -1),
        10: lambda: np.mean(values, axis=0),
        11: lambda: 1 - a,
        12: lambda: values[aux[0] if node.flags & 4 else 0],
        14: lambda: np.exp(a) / np.exp(a).sum(-1, keepdims=True),
        15: lambda: a * np.nan,  # Nothing may read it in evaluation.
        20: lambda: a.take(range(*aux[1:]), aux[0]),
        21: lambda: np.max(values, axis=0),
        25: lambda: a.sum(aux[0]),
        26: lambda: a.mean(aux[0]),
        27: lambda: np.log(a),
        30: lambda: a,
        31: lambda: np.concatenate(values, aux[0]),
        32: lambda: (a - a.mean(-1)[..., None]) / np.where(a.std(-1), a.std(-1), 1)[..., None],
        33: lambda: np.exp(a),
        34: lambda: np.sin(a),
        35: lambda: np.stack(values),
        36: lambda: np.flip(a, aux[0]),
    }[op]()


def is_pivot(node):
    return len(node.operands) == 1 and node.flags & 4


def with_gradients(nodes, steps):
    """The nodes that are above a variable at `all` or at `any` of the time steps."""
    marked = {n for n, node in enumerate(nodes) if not node.operands and node.flags & 1}
    history, replaced = [], set()
    for _ in range(1 + sum(node.pre >= 0 for node in nodes)):
        for n, node in enumerate(nodes):
            if node.operands and n not in replaced:
                marked = marked - {n} if marked.isdisjoint(node.operands) else marked | {n}
        history.append(marked)
        carried = {node.pre: n in marked for n, node in enumerate(nodes) if node.pre >= 0}
        replaced = set(carried)
        marked = marked - replaced | {state for state, has in carried.items() if has}
    return {n for n in range(len(nodes)) if steps(n in each for each in history)}


def stream(nodes, steps):
    """The output at each step. KANN computes only what lies below it, and keeps the states."""
    [feed], [output] = ([n for n, node in enumerate(nodes) if node.role & role] for role in (1, 2))
    needed = {output}
    for n in reversed(range(output + 1)):
        needed.update(nodes[n].operands if n in needed else ())
    values = {n: node.value for n, node in enumerate(nodes) if node.value is not None}
    for x in steps:
        values[feed] = x[None]
        for n in sorted(n for n in needed if nodes[n].operands):
            values[n] = compute(nodes[n], [values[k] for k in nodes[n].operands])
            values[nodes[n].pre] = values[n]
        yield values[output][0]


def run(nodes, *inputs, truth=None):
    """The outputs, and the cost if there is a `truth`. Sequences are (time, batch, ...)."""
    feeds = dict(zip((n for n, node in enumerate(nodes) if node.role & 1), inputs, strict=True))
    feeds |= {n: truth for n, node in enumerate(nodes) if node.role & 4 and truth is not None}
    values = {n: node.value for n, node in enumerate(nodes) if node.value is not None}
    history = {}

    def below(index):
        found = {index}
        for n in reversed(range(index + 1)):
            found |= set(nodes[n].operands if n in found and not is_pivot(nodes[n]) else ())
        return sorted(n for n in found if not is_pivot(nodes[n]))

    def evaluate(indices, time=..., replaced=()):
        for n in indices:
            if n in feeds:
                values[n] = np.asarray(feeds[n], float)[time]
            elif nodes[n].operands and n not in replaced and {*nodes[n].operands} <= values.keys():
                assert len(values[nodes[n].operands[0]].shape) <= 4
                values[n] = compute(nodes[n], [values[k] for k in nodes[n].operands])
                if nodes[n].pre >= 0:  # At once, as KANN does.
                    values[nodes[n].pre] = values[n]

    loops = {n: below(node.operands[0]) for n, node in enumerate(nodes) if is_pivot(node)}
    for index, node in enumerate(nodes):
        if index in loops:
            loop = loops[index]
            for time in range(len(feeds[next(n for n in loop if n in feeds)])):
                evaluate(loop, time, [nodes[n].pre for n in loop] if time else ())
                for n in values.keys() & {*loop}:
                    history.setdefault(n, []).append(values[n])
            if node.operands[0] in history:
                values[index] = compute(node, history[node.operands[0]])
        elif not any(index in loop for loop in loops.values()):
            evaluate([index])
    marked = [n for n, node in enumerate(nodes) if node.role & (2 if truth is None else 10)]
    return [np.array(history.get(n, values[n])) for n in marked]
