"""PPO on CartPole with the environment as tensor code: many seeds train in one compiled call."""

import argparse
import time

import numpy as np

import dunnock as dn
from dunnock import nn

HIDDEN, ENVIRONMENTS, HORIZON, EPOCHS, BATCHES = 64, 4, 128, 4, 4
RATE, CLIP_NORM, REWARD = 2.5e-3, 0.5, 0.1
GAMMA, LAMBDA, EPSILON, VALUE_WEIGHT = 0.98, 0.95, 0.2, 0.5
LONGEST = 500


def cartpole(state, action, xp=dn):
    """The next state, and whether the pole has fallen, as in Barto, Sutton and Anderson (1983)."""
    speed, angle, spin = (state[..., n] for n in (1, 2, 3))
    push = (20.0 * action - 10.0 + 0.05 * spin**2 * xp.sin(angle)) / 1.1
    inertia = 0.5 * (4 / 3 - 0.1 * xp.cos(angle) ** 2 / 1.1)
    torque = (9.8 * xp.sin(angle) - xp.cos(angle) * push) / inertia
    force = push - 0.05 * torque * xp.cos(angle) / 1.1
    state = state + 0.02 * xp.stack([speed, force, spin, torque], -1)
    return state, (abs(state[..., 0]) > 2.4) | (abs(state[..., 2]) > np.radians(12))


def actor_critic(seed):
    def mlp(outputs, gain):
        def dense(units, gain):
            return nn.Dense(units, init=nn.init.scaled("orthogonal", gain))

        hidden = dense(HIDDEN, 2**0.5), dn.tanh, dense(HIDDEN, 2**0.5), dn.tanh
        return nn.Sequential(*hidden, dense(outputs, gain))

    actor, critic = mlp(2, 0.01), mlp(1, 1.0)
    return dn.Model(lambda x: (actor(x), critic(x)[:, 0]), dn.Input(4), seed=seed)


def initial_weights(seeds):
    return dn.tree_map(
        lambda *each: np.stack(each), *(actor_critic(n).get_weights() for n in seeds)
    )


def training(model, iterations):
    """One seed's run: from its weights to its mean episode length in each iteration."""
    updates = iterations * EPOCHS * BATCHES
    adam = dn.optim.adam(lambda done: RATE * (1 - done / updates), epsilon=1e-5)

    def reset():
        return dn.random.uniform((ENVIRONMENTS, 4), low=-0.05, high=0.05)

    def rollout(weights, world):
        def act(world, _):
            state, age = world
            logits, value = model.apply(weights, state)
            action = dn.random.categorical(logits)
            log_p = -dn.losses.cross_entropy(logits, action)
            following, fallen = cartpole(state, action.astype("float32"))
            over = fallen | (age + 1 == LONGEST)
            world = dn.where(over[:, None], reset(), following), dn.where(over, 0, age + 1)
            return world, (state, action, log_p, value, over, dn.where(over, age + 1, 0))

        return dn.loop(act, world, length=HORIZON)

    def advantages(last_value, values, overs):
        def back(later, now):
            (advantage, next_value), (value, over) = later, now
            advantage = REWARD - value + GAMMA * dn.where(over, 0, next_value + LAMBDA * advantage)
            return (advantage, value), advantage

        return dn.loop(back, (0 * last_value, last_value), (values, overs), reverse=True)[1]

    def loss(weights, state, action, log_old, advantage, target):
        logits, value = model.apply(weights, state)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = dn.exp(-dn.losses.cross_entropy(logits, action) - log_old)
        clipped = dn.clip(ratio, 1 - EPSILON, 1 + EPSILON)
        surrogate = dn.minimum(ratio * advantage, clipped * advantage)
        return (VALUE_WEIGHT * (value - target) ** 2 - surrogate).mean()

    def update(learner, batch):
        weights, state = learner
        gradient = dn.grad(loss)(weights, *batch)
        norm = dn.sqrt(sum((g**2).sum() for g in gradient.values()))
        scale = dn.minimum(1, CLIP_NORM / norm)
        return adam.update(weights, dn.tree_map(lambda g: scale * g, gradient), state), None

    def iteration(carry, _):
        learner, world = carry
        world, (states, actions, log_p, values, overs, lengths) = rollout(learner[0], world)
        advantage = advantages(model.apply(learner[0], world[0])[1], values, overs)
        data = states, actions, log_p, advantage, advantage + values
        data = dn.tree_map(lambda x: x.reshape(-1, *x.shape[2:]), data)

        def epoch(learner, _):
            order = dn.random.permutation(HORIZON * ENVIRONMENTS).reshape(BATCHES, -1)
            return dn.loop(update, learner, dn.tree_map(lambda x: x[order], data))

        return (dn.loop(epoch, learner, length=EPOCHS)[0], world), (lengths.sum(), overs.sum())

    def run(weights):
        world = reset(), dn.zeros(ENVIRONMENTS, "int32")
        return dn.loop(iteration, ((weights, adam.init(weights)), world), length=iterations)[1]

    return run


def report(steps, episodes):
    """The quartiles over the seeds of the mean return in the last tenth of training."""
    last = max(steps.shape[1] // 10, 1)
    returns = steps[:, -last:].sum(1) / np.maximum(episodes[:, -last:].sum(1), 1)
    return "{1:.0f} ({0:.0f} to {2:.0f})".format(*np.percentile(returns, [25, 50, 75]))


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seeds", type=int, default=64)
    options.add_argument("--iterations", type=int, default=80)
    arguments = options.parse_args()

    weights, start = initial_weights(range(arguments.seeds)), time.perf_counter()
    results = dn.jit(dn.vmap(training(actor_critic(0), arguments.iterations)), seed=0)(weights)
    print(f"Median return {report(*results)}, in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
