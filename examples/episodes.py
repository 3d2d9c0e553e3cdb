"""What the reinforcement-learning examples share: their options, and scoring a policy."""

import argparse
import time

import gymnasium


def mean_return(policy, task, episodes=100):
    """The mean return of `policy(observation)`, on the same episodes whoever is scored."""
    environment, total = gymnasium.make(task), 0.0
    for episode in range(episodes):
        observation, over = environment.reset(seed=10_000 + episode)[0], False
        while not over:
            observation, reward, terminated, truncated, _ = environment.step(policy(observation))
            total, over = total + reward, terminated or truncated
    return float(total / episodes)


def main(description, train, tasks):
    """Run `train(task, steps, seed)`, which gives a policy. `tasks` has the usual steps of each."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("task", nargs="?", choices=list(tasks), default=next(iter(tasks)))
    options.add_argument("--steps", type=int, help="steps of the environment to learn from")
    options.add_argument("--episodes", type=int, default=100, help="episodes to score on")
    options.add_argument("--seed", type=int, nargs="+", default=[0])
    arguments = options.parse_args()
    for seed in arguments.seed:
        start = time.perf_counter()
        policy = train(arguments.task, arguments.steps or tasks[arguments.task], seed)
        seconds = time.perf_counter() - start
        score = mean_return(policy, arguments.task, arguments.episodes)
        print(f"{arguments.task}, seed {seed}: mean return {score:.1f}, trained in {seconds:.1f} s")
