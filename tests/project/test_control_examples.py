import re

import pytest
from support import peer, run_python, shared

pytestmark = pytest.mark.slow


def figure(pattern, *arguments):
    return float(re.search(pattern, run_python(*arguments).stdout)[1])


@pytest.mark.parametrize(
    ("script", "task", "steps", "floor"),
    [
        # A random policy scores about 22 on CartPole, and -1200 on Pendulum.
        ("ppo", "CartPole-v1", 10_000, 150),
        ("ppo", "Pendulum-v1", 40_000, -800),
        ("td3", "Pendulum-v1", 9_000, -600),
    ],
)
def test_a_short_run_learns(script, task, steps, floor):
    peer("gymnasium")
    options = task, "--steps", steps, "--episodes", 10
    assert figure(r"mean return (\S+),", f"examples/{script}.py", *options) > floor


def test_the_autoencoder_learns(tmp_path):
    peer("matplotlib")
    options = "--data", shared("data/mnist").parent, "--output", tmp_path, "--limit", 10_000
    # The mean image alone scores about 206.
    assert figure(r"Test loss: (\S+)", "examples/vae.py", "--epochs", 2, *options) < 180
    assert (tmp_path / "vae-samples.png").exists()


def test_many_seeds_learn_in_one_call():
    options = "--seeds", 4, "--iterations", 30
    assert figure(r"Median return (\S+)", "examples/seeds.py", *options) > 150


def test_the_pinn_approaches_the_exact_solution():
    # The initial condition alone has an error of about 60%.
    assert figure(r"grid: (\S+)%", "examples/burgers.py", "--steps", 10_000) < 10
