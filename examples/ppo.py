"""Proximal policy optimisation (Schulman et al., 2017), for discrete or continuous actions."""

import episodes
import gymnasium
import numpy as np

import dunnock as dn
from dunnock import nn

STEPS = {"CartPole-v1": 40_960, "Pendulum-v1": 102_400}
REWARD_SCALE = 0.1  # Keeps values within easy reach of a small tanh network.
HIDDEN = (64, 64)
HORIZON, EPOCHS, BATCH = 2048, 10, 128
RATE, CLIP_NORM = 1e-3, 0.5
GAMMA, LAMBDA, EPSILON, VALUE_WEIGHT = 0.98, 0.95, 0.2, 0.5


def mlp(outputs, gain):
    def dense(units, gain):
        return nn.Dense(units, init=nn.init.scaled("orthogonal", gain))

    hidden = (layer for units in HIDDEN for layer in (dense(units, 2**0.5), dn.tanh))
    return nn.Sequential(*hidden, dense(outputs, gain))


class Categorical(nn.Layer):
    """A policy over numbered actions. Its output is their logits."""

    def __init__(self, space):
        super().__init__()
        self.logits = mlp(int(space.n), gain=0.01)

    def forward(self, observation):
        return {"logits": self.logits(observation)}

    def log_probability(self, output, action):
        return -dn.losses.cross_entropy(output["logits"], action)

    def sample(self, output, rng):
        return (output["logits"] + rng.gumbel(size=len(output["logits"]))).argmax()

    def most_likely(self, output):
        return output["logits"].argmax()


class Gaussian(nn.Layer):
    """A policy over real actions, whose spread is learned but doesn't depend on the state."""

    def __init__(self, space):
        super().__init__()
        self.size, self.mean = space.shape[0], mlp(space.shape[0], gain=0.01)

    def forward(self, observation):
        return {"mean": self.mean(observation), "log_std": self.weight("log_std", self.size, 0.0)}

    def log_probability(self, output, action):
        z = (action - output["mean"]) * dn.exp(-output["log_std"])
        return -(0.5 * z**2 + output["log_std"] + 0.5 * np.log(2 * np.pi)).sum(-1)

    def sample(self, output, rng):
        return output["mean"] + np.exp(output["log_std"]) * rng.standard_normal(self.size, "f")

    def most_likely(self, output):
        return output["mean"]


class ActorCritic(nn.Layer):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.value = policy, mlp(1, gain=1.0)

    def forward(self, observation):
        return self.policy(observation) | {"value": self.value(observation)[:, 0]}

    def loss(self, output, target):
        """The clipped surrogate objective, and the value function's error."""
        advantage = target["advantage"]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = dn.exp(self.policy.log_probability(output, target["action"]) - target["log_old"])
        clipped = dn.clip(ratio, 1 - EPSILON, 1 + EPSILON)
        surrogate = dn.minimum(ratio * advantage, clipped * advantage)
        return VALUE_WEIGHT * (output["value"] - target["return"]) ** 2 - surrogate


def advantages(errors, over):
    """Generalised advantage estimates (Schulman et al., 2016), from one-step errors."""
    found, following = np.empty(len(errors), np.float32), 0.0
    for t in reversed(range(len(errors))):
        found[t] = following = errors[t] + (0.0 if over[t] else GAMMA * LAMBDA * following)
    return found


def train(task, steps, seed):
    environment, rng = gymnasium.make(task), np.random.default_rng(seed)
    space = environment.action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        policy = Categorical(space)
    else:
        policy, environment = Gaussian(space), gymnasium.wrappers.ClipAction(environment)
    net = ActorCritic(policy)
    model = dn.Model(net, dn.Input(environment.observation_space.shape), seed=seed)
    model.set_scaling(input=(0, 1))
    iterations = -(-steps // HORIZON)
    updates = iterations * EPOCHS * HORIZON // BATCH
    # At a constant rate, a policy that has become nearly deterministic can be thrown far off.
    adam = dn.optim.adam(lambda done: RATE * (1 - done / updates), epsilon=1e-5)
    trainer = dn.Trainer(model, net.loss, adam, clip_norm=CLIP_NORM)
    log_probability, seen = dn.jit(policy.log_probability), dn.Moments()

    state = environment.reset(seed=seed)[0]
    for _ in range(iterations):
        rollout = []
        for _ in range(HORIZON):
            action = policy.sample(model.predict_one(state), rng)
            following, reward, terminated, truncated, _ = environment.step(action)
            rollout.append((state, action, reward, following, terminated, terminated or truncated))
            state = environment.reset()[0] if terminated or truncated else following
        states, actions, rewards, nexts, terminal, over = map(np.array, zip(*rollout, strict=True))

        old = model.predict(states)
        future = GAMMA * ~terminal * model.predict(nexts)["value"]
        errors = REWARD_SCALE * rewards + future - old["value"]
        advantage = advantages(errors, over)
        target = {"action": actions, "log_old": log_probability(old, actions)}
        target |= {"advantage": advantage, "return": old["value"] + advantage}
        trainer.fit(states, target, epochs=EPOCHS, batch_size=BATCH, progress=False)

        seen.update(states)
        model.fit_scaling(seen)
    return lambda observation: policy.most_likely(model.predict_one(observation))


if __name__ == "__main__":
    episodes.main(__doc__, train, STEPS)
