"""The benchmark runs, and its peers compute what we do. Nothing here is timed."""

import dataclasses

import numpy as np
import pytest
from support import assert_close, peer, run_python, sequences

import dunnock as dn
from benchmarks import functions
from benchmarks.__main__ import SUITES
from benchmarks.published.prepare import prepared
from benchmarks.suites import sweep
from benchmarks.suites.compare import require_agreement
from benchmarks.worker import sampled
from benchmarks.workloads import BY_NAME, OTHER_FUNCTIONS, Workload

pytestmark = pytest.mark.slow


def test_the_table_is_printed():
    peer("onnxruntime")
    result = run_python("-m", "benchmarks", "act-policy", "--threads", 1, "--rounds", 1)
    header, _, row = (line.split("|") for line in result.stdout.splitlines()[-3:])
    assert len(header) == len(row)
    assert all(cell.strip() for cell in row[1:-1])


@pytest.mark.parametrize("side", ["torch", "jax"])
@pytest.mark.parametrize("name", ["mlp-odd", "own-cell", "normlstm", "bigru-ctc"])
def test_each_peer_learns(side, name):
    peer(side)
    workload = BY_NAME[name]
    workload = dataclasses.replace(workload, batch=2, steps=workload.steps and (20, 24))
    for step in peer(f"benchmarks.sides.{side}_side").train(workload).values():
        losses = [float(step(0)) for _ in range(4)]
        assert (np.diff(losses) < 0).all()


def test_the_ctc_written_for_jax_is_ours(rng):
    peer("jax")
    from benchmarks.sides import jax_side

    logits, labels = sequences(rng, [9, 6], 4), [np.array([1, 1, 3]), np.array([2])]
    real = jax_side.padded([np.ones(len(each)) for each in logits], 12)
    theirs = jax_side.ctc(
        jax_side.padded(logits, 12), real, peer("jax.numpy").array(jax_side.padded(labels, 4).T)
    )
    assert_close(dn.jit(dn.losses.ctc)(dn.Ragged(logits), dn.Ragged(labels)), theirs)


def test_every_suite_has_a_command():
    peer("stable_baselines3")
    script = f"""
import contextlib
from benchmarks.__main__ import run
for suite in {SUITES}:
    with contextlib.suppress(SystemExit):
        run(suite, "--help")
"""
    assert run_python("-c", script).stdout.count("usage: python -m benchmarks") == len(SUITES) > 10


def test_an_unknown_name_is_refused():
    result = run_python("-m", "benchmarks", "mlp-huge", check=False)
    assert result.returncode and "'mlp-huge'" in result.stderr and "mlp-small" in result.stderr


def test_the_sweep_is_seeded_and_within_its_ranges():
    cases = [sweep.case(0, number) for number in range(35)]
    assert cases[3] == sweep.case(0, 3) != sweep.case(1, 3)
    assert all(8 <= min(c.sizes) <= max(c.sizes) <= 1024 and 1 <= c.batch <= 512 for c in cases)


@pytest.mark.parametrize(
    ("task", "network", "sizes", "sides"),
    [
        ("train_module", "tcn", (6, 9), ["torch"]),
        ("run_file", "ds-cnn", (5, 13), ["onnxruntime", "openvino"]),
    ],
)
def test_the_peers_of_a_published_model_give_our_numbers(task, network, sizes, sides, tmp_path):
    """The benchmark itself makes this check on every row."""
    peer("torch"), peer("onnxscript")
    workload = Workload(network, task, network, sizes, 3 if task == "train_module" else 1)
    workload, results = prepared(workload, tmp_path), {}
    for side in ("dunnock", *sides):
        [form] = getattr(peer(f"benchmarks.sides.{side}_side"), task)(workload).values()
        results[side] = {"values": sampled([form(0), form(0)])}
    require_agreement(workload, results)
    results[side]["values"][-1][0] += 0.1
    with pytest.raises(SystemExit, match=side):
        require_agreement(workload, results)


@pytest.mark.parametrize("workload", OTHER_FUNCTIONS, ids=lambda each: each.name)
def test_each_function_is_the_same_in_jax(workload, monkeypatch):
    peer("jax")
    found = {}
    for side in ("dunnock", "jax"):
        monkeypatch.setattr(functions, "rng", np.random.default_rng(0))
        [call] = peer(f"benchmarks.sides.{side}_side").call(workload).values()
        found[side] = {"values": sampled(call(0))}
    require_agreement(workload, found)
