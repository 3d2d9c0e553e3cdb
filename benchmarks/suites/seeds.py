"""Times PPO over many seeds in one call, `examples/seeds.py`, beside the same program in JAX.

Each library has a process and one core. Its first call includes compiling.
"""

import importlib
import os
import sys
import tempfile

from benchmarks import ROOT
from benchmarks.timing import in_own_process, print_header, print_row, timed


def jax_training(ppo, iterations):
    import jax
    import jax.numpy as jnp
    from jax import lax, random

    def network(weights, x):
        def mlp(layers, x):
            for weight, bias in layers[:-1]:
                x = jnp.tanh(x @ weight + bias)
            return x @ layers[-1][0] + layers[-1][1]

        return mlp(weights[:3], x), mlp(weights[3:], x)[:, 0]

    def log_probability(logits, action):
        return jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], 1)[:, 0]

    def reset(key):
        return random.uniform(key, (ppo.ENVIRONMENTS, 4), minval=-0.05, maxval=0.05)

    def rollout(weights, world, key):
        def act(world, key):
            (state, age), keys = world, random.split(key)
            logits, value = network(weights, state)
            action = random.categorical(keys[0], logits)
            following, fallen = ppo.cartpole(state, action.astype("float32"), jnp)
            over = fallen | (age + 1 == ppo.LONGEST)
            world = jnp.where(over[:, None], reset(keys[1]), following), jnp.where(over, 0, age + 1)
            log_p = log_probability(logits, action)
            return world, (state, action, log_p, value, over, jnp.where(over, age + 1, 0))

        return lax.scan(act, world, random.split(key, ppo.HORIZON))

    def back(later, now):
        (advantage, next_value), (value, over) = later, now
        future = jnp.where(over, 0, next_value + ppo.LAMBDA * advantage)
        advantage = ppo.REWARD - value + ppo.GAMMA * future
        return (advantage, value), advantage

    def loss(weights, state, action, log_old, advantage, target):
        logits, value = network(weights, state)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = jnp.exp(log_probability(logits, action) - log_old)
        clipped = jnp.clip(ratio, 1 - ppo.EPSILON, 1 + ppo.EPSILON)
        surrogate = jnp.minimum(ratio * advantage, clipped * advantage)
        return (ppo.VALUE_WEIGHT * (value - target) ** 2 - surrogate).mean()

    def update(learner, batch):
        weights, mean, square, done = learner
        gradient = jax.grad(loss)(weights, *batch)
        norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradient)))
        gradient = jax.tree.map(lambda g: jnp.minimum(1, ppo.CLIP_NORM / norm) * g, gradient)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, square, gradient)
        rate = ppo.RATE * (1 - done / (iterations * ppo.EPOCHS * ppo.BATCHES))
        first, second = (1 - beta ** (done + 1) for beta in (0.9, 0.999))

        def stepped(w, m, s):
            return w - rate * m / first / (jnp.sqrt(s / second) + 1e-5)

        return (jax.tree.map(stepped, weights, mean, square), mean, square, done + 1), None

    def iteration(carry, key):
        (learner, world), keys = carry, random.split(key, 1 + ppo.EPOCHS)
        world, (states, actions, log_p, values, overs, lengths) = rollout(
            learner[0], world, keys[0]
        )
        last = network(learner[0], world[0])[1]
        advantage = lax.scan(back, (0 * last, last), (values, overs), reverse=True)[1]
        data = states, actions, log_p, advantage, advantage + values
        data = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data)

        def epoch(learner, key):
            order = random.permutation(key, ppo.HORIZON * ppo.ENVIRONMENTS).reshape(ppo.BATCHES, -1)
            return lax.scan(update, learner, jax.tree.map(lambda x: x[order], data))

        return (lax.scan(epoch, learner, keys[1:])[0], world), (lengths.sum(), overs.sum())

    def run(weights, key):
        keys, zeros = random.split(key, 1 + iterations), jax.tree.map(jnp.zeros_like, weights)
        world = reset(keys[0]), jnp.zeros(ppo.ENVIRONMENTS, "int32")
        return lax.scan(iteration, ((weights, zeros, zeros, 0.0), world), keys[1:])[1]

    def call(weights):
        arrays = [*weights.values()]
        layers, keys = [*zip(arrays[::2], arrays[1::2], strict=True)], random.key(0)
        return jax.device_get(compiled(layers, random.split(keys, len(arrays[0]))))

    compiled = jax.jit(jax.vmap(run))
    return call


def run(side, seeds, iterations):
    """The seconds of the first call and of the second, and the returns."""
    if hasattr(os, "sched_setaffinity"):  # Before any library sizes its pool.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    sys.path.insert(0, str(ROOT / "examples"))
    ppo, dn = map(importlib.import_module, ("seeds", "dunnock"))
    if side == "JAX":
        train = jax_training(ppo, iterations)
    else:
        train = dn.jit(dn.vmap(ppo.training(ppo.actor_critic(0), iterations)), seed=0)
    weights = ppo.initial_weights(range(seeds))
    (first, _), (second, results) = (timed(train, weights) for _ in range(2))
    return first, second, ppo.report(*results)


def main(seeds=64, iterations=80):
    print_header("Library", "First call", "Second call", "Median return")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["DUNNOCK_CACHE"] = empty_cache
        found = {side: in_own_process(run, side, seeds, iterations) for side in ("dunnock", "JAX")}
    for side, (first, second, returns) in found.items():
        print_row(side, f"{first:.1f} s", f"{second:.1f} s", returns)
    print(f"\nRatio of the second calls: {found['JAX'][1] / found['dunnock'][1]:.2f}x")
