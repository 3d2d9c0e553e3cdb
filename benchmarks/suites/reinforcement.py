"""Times the PPO and TD3 examples beside Stable-Baselines3, and prints a Markdown table.

Each run has a process and one thread to itself. A time covers building the networks, compiling from
an empty cache, the environment and training; it leaves out imports and scoring.
"""

import functools
import importlib
import os
import sys
import tempfile

from benchmarks import ROOT
from benchmarks.timing import in_own_process, print_header, print_row, timed

RUNS = [("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("td3", "Pendulum-v1")]


def baseline_ppo(ppo, task, steps, seed):
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    scaled = gymnasium.wrappers.TransformReward(gymnasium.make(task), ppo.REWARD_SCALE.__mul__)
    environment = VecNormalize(DummyVecEnv([lambda: scaled]), norm_reward=False)
    model = PPO(
        "MlpPolicy",
        environment,
        learning_rate=lambda remaining: ppo.RATE * remaining,
        n_steps=ppo.HORIZON,
        batch_size=ppo.BATCH,
        n_epochs=ppo.EPOCHS,
        gamma=ppo.GAMMA,
        gae_lambda=ppo.LAMBDA,
        clip_range=ppo.EPSILON,
        vf_coef=ppo.VALUE_WEIGHT,
        max_grad_norm=ppo.CLIP_NORM,
        policy_kwargs={"net_arch": list(ppo.HIDDEN)},
        seed=seed,
        device="cpu",
    ).learn(steps)
    return lambda x: model.predict(environment.normalize_obs(x), deterministic=True)[0]


def baseline_td3(td3, task, steps, seed):
    import gymnasium
    import numpy as np
    from stable_baselines3 import TD3
    from stable_baselines3.common.noise import NormalActionNoise

    environment = gymnasium.make(task)
    zeros = np.zeros(environment.action_space.shape)
    model = TD3(
        "MlpPolicy",
        environment,
        learning_rate=td3.RATE,
        buffer_size=steps,
        learning_starts=td3.RANDOM_STEPS,
        batch_size=td3.BATCH,
        tau=td3.TAU,
        gamma=td3.GAMMA,
        action_noise=NormalActionNoise(zeros, zeros + td3.EXPLORATION),
        policy_delay=td3.POLICY_DELAY,
        target_policy_noise=td3.SMOOTHING,
        target_noise_clip=td3.SMOOTHING_LIMIT,
        policy_kwargs={"net_arch": list(td3.HIDDEN)},
        seed=seed,
        device="cpu",
    ).learn(steps)
    return lambda x: model.predict(x, deterministic=True)[0]


def run(ours, algorithm, task, seed, share, episodes):
    """The steps taken, the seconds that they took, and the policy's mean return."""
    sys.path.insert(0, str(ROOT / "examples"))
    example, scoring = map(importlib.import_module, (algorithm, "episodes"))
    train = example.train
    if not ours:
        # PyTorch's optimizers import `_dynamo` when the first is made, which takes seconds.
        for module in ("stable_baselines3", "torch._dynamo"):
            importlib.import_module(module)
        train = functools.partial({"ppo": baseline_ppo, "td3": baseline_td3}[algorithm], example)
    steps = round(share * example.STEPS[task])
    seconds, policy = timed(train, task, steps, seed)
    return steps, seconds, scoring.mean_return(policy, task, episodes)


def cold_run(*arguments):
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.update(DUNNOCK_CACHE=empty_cache, DUNNOCK_THREADS="1", OMP_NUM_THREADS="1")
        return in_own_process(run, *arguments)


def main(*seeds, share=1.0, episodes=100):
    """--share is the part of the examples' steps to take, and --episodes how many to score on."""
    columns = "dunnock", "Stable-Baselines3", "Ratio", "Our return", "Its return"
    print_header("Algorithm", "Task", "Seed", "Steps", *columns)
    for algorithm, task in RUNS:
        for seed in map(int, seeds or [0]):
            steps, ours, our_return = cold_run(True, algorithm, task, seed, share, episodes)
            _, theirs, their_return = cold_run(False, algorithm, task, seed, share, episodes)
            times = f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}x"
            returns = f"{our_return:.0f}", f"{their_return:.0f}"
            print_row(algorithm.upper(), task, seed, f"{steps:,}", *times, *returns)
