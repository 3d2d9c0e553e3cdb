"""JAX: one jitted step with donated buffers, `lax.scan` with the input product outside, one padded
shape, and data that is already on the device."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from benchmarks import functions
from benchmarks.workloads import RESNET_STAGES

NEVER = -1e30
rng = np.random.default_rng(0)


def set_threads(threads):
    """XLA sizes its pool from the process's affinity. Waiting on each step is quicker in line."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def weight(*shape):
    return jnp.asarray(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape), jnp.float32)


def dense(inputs, outputs):
    return weight(inputs, outputs), jnp.zeros(outputs)


def affine(size):
    return jnp.ones(size), jnp.zeros(size)


def convolve(x, kernel, stride=1, padding="VALID"):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)


def normalised(x, axes, gain, bias):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * gain + bias


def mlp(workload):
    def apply(layers, x):
        for w, b in layers[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    return list(map(dense, workload.sizes, workload.sizes[1:])), apply


def cnn(workload):
    def apply(weights, x):
        for kernel, bias in weights[:2]:
            x = jax.nn.relu(convolve(x, kernel) + bias)
        x = x.reshape(-1, 12, 2, 12, 2, 32).max((2, 4)).reshape(len(x), -1)
        (w1, b1), (w2, b2) = weights[2:]
        return jax.nn.relu(x @ w1 + b1) @ w2 + b2

    kernels = [(weight(3, 3, inputs, 32), jnp.zeros(32)) for inputs in (1, 32)]
    return [*kernels, dense(4608, 128), dense(128, 10)], apply


def resnet(workload):
    """Without running statistics, which only makes it quicker."""

    def unit(x, kernel, gain, bias, stride=1):
        return normalised(convolve(x, kernel, stride, [(1, 1)] * 2), (0, 1, 2), gain, bias)

    def apply(weights, x):
        stem, *units, (w, b) = weights
        x = jax.nn.relu(unit(x, *stem))
        for first, second in zip(units[::2], units[1::2], strict=True):
            added = first[0].shape[-1] - x.shape[-1]
            y = unit(jax.nn.relu(unit(x, *first, stride=2 if added else 1)), *second)
            if added:
                x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(added // 2, added // 2)])
            x = jax.nn.relu(x + y)
        return x.mean((1, 2)) @ w + b

    widths = [3, RESNET_STAGES[0], *(width for width in RESNET_STAGES for _ in range(6))]
    units = [(weight(3, 3, a, b), *affine(b)) for a, b in itertools.pairwise(widths)]
    return [*units, dense(widths[-1], 10)], apply


def lstm_step(w, state, x):
    h, c = state
    recurrent = h @ w["state"]
    if "norms" in w:
        recurrent = normalised(recurrent, -1, w["norms"][1], 0)
    admit, keep, candidate, reveal = jnp.split(x + recurrent, 4, -1)
    c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    shown = normalised(c, -1, *w["norms"][2]) if "norms" in w else c
    h = jax.nn.sigmoid(reveal) * jnp.tanh(shown)
    return (h, c), h


def gru_step(w, h, x):
    xr, xz, xn = jnp.split(x, 3, -1)
    hr, hz, hn = jnp.split(h @ w["state"] + w["state_bias"], 3, -1)
    candidate = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    h = candidate + jax.nn.sigmoid(xz + hz) * (h - candidate)
    return h, h


def minimal_step(w, h, x):
    gate, candidate = jnp.split(x + h @ w["state"], 2, -1)
    h = h + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - h)
    return h, h


CELLS = {"lstm": (lstm_step, 4), "normlstm": (lstm_step, 4), "minimal": (minimal_step, 2)}
CELLS |= {"gru": (gru_step, 3), "bigru": (gru_step, 3)}


def cell_weights(workload):
    (inputs, hidden, _), (step, gates) = workload.sizes, CELLS[workload.network]
    w = {"input": dense(inputs, gates * hidden), "state": weight(hidden, gates * hidden)}
    if step is gru_step:
        w["state_bias"] = jnp.zeros(gates * hidden)
    if workload.network == "normlstm":
        w["norms"] = jnp.ones(gates * hidden), jnp.ones(gates * hidden), affine(hidden)
    return w


def recurrent(workload):
    (_, hidden, outputs), (step, _) = workload.sizes, CELLS[workload.network]

    def run(w, x, real=None):
        projected = x @ w["input"][0]
        if "norms" in w:
            projected = normalised(projected, -1, w["norms"][0], 0)
        projected, zeros = projected + w["input"][1], jnp.zeros((x.shape[1], hidden))
        if real is None:
            state = (zeros, zeros) if step is lstm_step else zeros
            return lax.scan(functools.partial(step, w), state, projected)[1]

        def backwards(h, inputs):  # The state stays zero until the sequence's own last step.
            h = step(w, h, inputs[0])[0] * inputs[1][:, None]
            return h, h

        return lax.scan(backwards, zeros, (projected, real), reverse=True)[1]

    def apply(weights, x, real):
        forwards, *backwards, (w, b) = weights
        states = [run(forwards, x), *(run(each, x, real) for each in backwards)]
        return jnp.concatenate(states, -1) @ w + b

    cells = [cell_weights(workload) for _ in range(1 + workload.uses_ctc)]
    return [*cells, dense(len(cells) * hidden, outputs)], apply


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)


def ctc(logits, real, labels):
    """Labels are (batch, longest), filled with blanks."""
    lattice = (
        jnp.zeros((len(labels), 2 * labels.shape[1] + 1), labels.dtype).at[:, 1::2].set(labels)
    )
    skips = lattice != jnp.pad(lattice, [(0, 0), (2, 0)])[:, :-2]
    emitted = jnp.einsum(
        "tbc,bsc->tbs", jax.nn.log_softmax(logits), jax.nn.one_hot(lattice, logits.shape[-1])
    )

    def step(alpha, inputs):
        shifted = jnp.pad(alpha, [(0, 0), (2, 0)], constant_values=NEVER)
        ways = jnp.logaddexp(alpha, shifted[:, 1:-1])
        ways = jnp.logaddexp(ways, jnp.where(skips, shifted[:, :-2], NEVER))
        return jnp.where(inputs[1][:, None] > 0, ways + inputs[0], alpha), None

    alpha = lax.scan(step, jnp.full(lattice.shape, NEVER).at[:, 0].set(0), (emitted, real))[0]
    ends = 2 * (labels > 0).sum(-1, keepdims=True) - jnp.arange(2)
    return -jax.nn.logsumexp(jnp.take_along_axis(alpha, ends, -1), -1)


def padded(sequences, steps):
    """Time-major, and filled with zeros."""
    result = np.zeros((steps, len(sequences), *sequences[0].shape[1:]), sequences[0].dtype)
    for number, sequence in enumerate(sequences):
        result[: len(sequence), number] = sequence
    return result


def problem(workload):
    """The weights, `loss(weights, *batch)`, and the batches."""
    if not workload.steps:
        weights, apply = {"mlp": mlp, "cnn": cnn, "resnet": resnet}[workload.network](workload)
        data = jax.device_put(list(workload.batches()))
        return weights, lambda w, x, y: cross_entropy(apply(w, x), y).mean(), data

    def loss(weights, x, real, y):
        logits = apply(weights, x, real)
        if workload.uses_ctc:
            return ctc(logits, real, y).mean()
        return (cross_entropy(logits, y) * real).sum() / real.sum()

    (weights, apply), steps = recurrent(workload), workload.steps[1]
    data = [
        (
            padded(x, steps),
            padded([np.ones(len(each), np.float32) for each in x], steps),
            padded(y, steps // 20).T if workload.uses_ctc else padded(y, steps),
        )
        for x, y in workload.batches()
    ]
    return weights, loss, jax.device_put(data)


def stepper(weights, loss, data, waits=True):
    @functools.partial(jax.jit, donate_argnums=0)
    def adam(state, batch):
        weights, means, squares, count = state
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradient)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradient)
        rate, root = 1e-3 / (1 - 0.9 ** (count + 1)), lax.rsqrt(1 - 0.999 ** (count + 1))
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) * root + 1e-8), weights, means, squares
        )
        return (weights, means, squares, count + 1), value

    state = [(weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(0))]

    def step(number):
        state[0], value = adam(state[0], data[number])
        return value.block_until_ready() if waits else value

    step.state = state
    return step


def train(workload):
    return {"jit": stepper(*problem(workload))}


def act(workload):
    weights, apply = mlp(workload)
    samples = jax.device_put([x for x, _ in workload.batches()])
    run = jax.jit(functools.partial(apply, weights))
    return {"jit": lambda n: run(samples[n]).block_until_ready()}


def act_and_update(workload):
    step, run = stepper(*problem(workload)), jax.jit(mlp(workload)[1])
    samples = jax.device_put([x[:1] for x, _ in workload.batches()])
    return {"jit": lambda n: (run(step.state[0][0], samples[n]).block_until_ready(), step(n))}


def stream(workload):
    cell, (w, b) = cell_weights(workload), dense(*workload.sizes[1:])
    samples = jax.device_put([x for x, _ in workload.batches()])
    state = [jnp.zeros((1, workload.sizes[1]))]

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(h, x):
        h = gru_step(cell, h, x @ cell["input"][0] + cell["input"][1])[0]
        return h, h @ w + b

    def step(number):
        state[0], y = advance(state[0], samples[number])
        return y.block_until_ready()

    return {"jit": step}


def hvp(workload):
    """A gradient and a Hessian-vector product, in each way of nesting the two modes."""

    def forward_over_reverse(f, weights, v):
        return jax.jvp(jax.grad(f), (weights,), (v,))

    def reverse_over_reverse(f, weights, v):
        gradient, pull = jax.vjp(jax.grad(f), weights)
        return gradient, pull(v)

    def reverse_over_forward(f, weights, v):
        return jax.grad(lambda w, v: jax.jvp(f, (w,), (v,))[1], (1, 0))(weights, v)

    def form(way):
        run = jax.jit(lambda weights, v, batch: way(lambda w: loss(w, *batch), weights, v))
        return lambda n: jax.block_until_ready(run(weights, v, data[n]))

    weights, loss, data = problem(workload)
    v = jax.tree.map(jnp.copy, weights)
    ways = forward_over_reverse, reverse_over_reverse, reverse_over_forward
    return {way.__name__: form(way) for way in ways}


def call(workload):
    transforms = {"vmap": jax.vmap, "grad": jax.grad, "tree_map": jax.tree.map}
    loops = {"loop": lax.scan, "while_loop": lax.while_loop}
    special = {"solve_triangular": solve_triangular, "logsumexp": jax.nn.logsumexp}
    function, arguments = functions.build(
        workload, functions.Library(jnp, **transforms, **loops, **special)
    )
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return {"jit": lambda _: jax.block_until_ready(compiled(*arguments))}
