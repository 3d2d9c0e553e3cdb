"""Programs and pickles from earlier releases go on working."""

import json
import shutil

import numpy as np
import pytest
from golden import cases, programs
from support import assert_close
from test_golden import assert_agrees

import dunnock as dn

RELEASES = sorted(cases.FOLDER.glob("release-*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


@each_release
@pytest.mark.parametrize("name", programs.PICKLES)
def test_a_stored_pickle_gives_its_stored_results(release, name):
    assert_agrees(programs.unpickled_results(release / f"{name}.pickle"), stored(release, name))


@each_release
def test_a_stream_goes_on_from_a_stored_state(release):
    expected, stream = stored(release, "stream"), programs.stream_model().stream()
    stream.set_state(expected["state"])
    assert_close(np.array([stream(x) for x in cases.X[6:9]]), np.array(expected["next"]))


@each_release
def test_the_command_resumes_a_stored_checkpoint(release, tmp_path):
    def losses():
        with dn.formats.archive.read_archive(tmp_path / "table.checkpoint", "checkpoint") as saved:
            return saved[0]["run"]["history"]["figures"]["loss"]

    shutil.copy(release / "table.checkpoint", tmp_path)
    before = losses()
    predicted = programs.train_on_table(tmp_path)["price"]
    assert losses()[:3] == before != losses()
    # Hundreds of updates follow, in which another processor's rounding grows.
    assert_close(predicted, np.array(stored(release, "table")["price"]), 1e-3)


def accepts(new, old):
    """Whether every call that fits the `old` arguments fits the `new`, with the same defaults."""
    positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
    named = {name: default for name, kind, default in new if "POSITIONAL_ONLY" not in kind}
    added = [each for each in new if each[0] not in {name for name, _, _ in old}]
    return (
        [each[:2] for each in new[: len(positional)]] == [each[:2] for each in positional]
        and all(name in named and default in (None, named[name]) for name, _, default in old)
        and all(default or kind.startswith("VAR") for _, kind, default in added)
    )


@each_release
def test_every_public_name_keeps_its_arguments(release):
    present = programs.signatures()
    for name, old in stored(release, "signatures").items():
        assert accepts(present[name], old), name


def test_a_changed_argument_is_noticed():
    x, axis = ["x", "POSITIONAL_OR_KEYWORD", None], ["axis", "KEYWORD_ONLY", "0"]
    assert accepts([x, axis, ["new", "KEYWORD_ONLY", "1"]], [x, axis])
    others = [x], [["y", *x[1:]], axis], [x, [*axis[:2], "1"]], [x, axis, ["new", axis[1], None]]
    assert not any(accepts(new, [x, axis]) for new in others)
