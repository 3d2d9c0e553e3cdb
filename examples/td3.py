"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import episodes
import gymnasium
import numpy as np

import dunnock as dn
from dunnock import nn

STEPS = {"Pendulum-v1": 15_000}
HIDDEN = (64, 64)
RANDOM_STEPS, BATCH, RATE = 1000, 100, 1e-3
GAMMA, TAU, POLICY_DELAY = 0.98, 0.005, 2
# Actions, and these noises, are scaled to lie between -1 and 1.
EXPLORATION, SMOOTHING, SMOOTHING_LIMIT = 0.1, 0.2, 0.5


def mlp(outputs):
    hidden = (layer for units in HIDDEN for layer in (nn.Dense(units), dn.relu))
    return nn.Sequential(*hidden, nn.Dense(outputs))


def twin_critics(state, action):
    both = dn.concatenate([state, action], axis=-1)
    return mlp(1)(both)[:, 0], mlp(1)(both)[:, 0]


def train(task, steps, seed):
    environment, rng = gymnasium.make(task), np.random.default_rng(seed)
    low, high = environment.action_space.low, environment.action_space.high
    states, actions = dn.Input(environment.observation_space.shape), dn.Input(len(low))

    actor = dn.Model(
        nn.Sequential(mlp(len(low)), nn.Sequential(dn.tanh, name="action")), states, seed=seed
    )
    critics = dn.Model(twin_critics, {"state": states, "action": actions}, seed=seed + 1000)
    target_actor, target_critics = actor.copy(), critics.copy()

    def critic_loss(q, after):
        action = target_actor(after["state"])
        noise = dn.random.normal(action.shape, std=SMOOTHING)
        action = dn.clip(action + dn.clip(noise, -SMOOTHING_LIMIT, SMOOTHING_LIMIT), -1, 1)
        y = after["reward"] + after["discount"] * dn.minimum(
            *target_critics(after["state"], action)
        )
        return (q[0] - y) ** 2 + (q[1] - y) ** 2

    def actor_loss(action, state):
        return -critics(state, action)[0]

    def in_range(action):
        return low + (action + 1) / 2 * (high - low)

    critic_trainer = dn.Trainer(critics, critic_loss, dn.optim.adam(RATE))
    actor_trainer = dn.Trainer(actor, actor_loss, dn.optim.adam(RATE))
    shapes = states.shape, actions.shape, (), states.shape, ()
    replay = [np.zeros((steps, *shape), np.float32) for shape in shapes]

    state = environment.reset(seed=seed)[0]
    for t in range(steps):
        if t < RANDOM_STEPS:
            action = rng.uniform(-1, 1, actions.shape)
        else:
            action = actor.predict_one(state, noise={"action": EXPLORATION}).clip(-1, 1)
        following, reward, terminated, truncated, _ = environment.step(in_range(action))
        transition = state, action, reward, following, 0 if terminated else GAMMA
        for column, value in zip(replay, transition, strict=True):
            column[t] = value
        state = environment.reset()[0] if terminated or truncated else following
        if t < RANDOM_STEPS:
            continue

        rows = rng.integers(t + 1, size=BATCH)
        s, a, r, s_next, discount = (column.take(rows, 0) for column in replay)
        critic_trainer.step(
            {"state": s, "action": a}, {"state": s_next, "reward": r, "discount": discount}
        )
        if t % POLICY_DELAY == 0:
            actor_trainer.step(s, s)
            target_actor.blend(actor, TAU)
            target_critics.blend(critics, TAU)
    return lambda observation: in_range(actor.predict_one(observation))


if __name__ == "__main__":
    episodes.main(__doc__, train, STEPS)
