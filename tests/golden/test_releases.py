"""Programs and pickles from earlier releases go on working."""

import io
import json
import pickle
import re
import shutil

import numpy as np
import pytest
from golden import cases, programs
from support import assert_agrees, assert_close, run_python

from dunnock.formats.archive import read_archive

RELEASES = sorted(cases.FOLDER.glob("release-*"))
PICKLES = sorted(cases.FOLDER.glob("release-*/*.pickle"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_pickle_gives_its_stored_results(path):
    assert_agrees(programs.unpickled_results(path), stored(path.parent, path.stem))


def test_the_latest_release_has_every_kind_of_pickle():
    assert {path.stem for path in RELEASES[-1].glob("*.pickle")} == set(programs.PICKLES)


@each_release
def test_a_stream_goes_on_from_a_stored_state(release):
    expected, stream = stored(release, "stream"), programs.stream_model().stream()
    stream.set_state(expected["state"])
    assert_close(np.array([stream(x) for x in cases.X[6:9]]), np.array(expected["next"]))


@each_release
def test_the_command_resumes_a_stored_checkpoint(release, tmp_path):
    def losses():
        with read_archive(tmp_path / "table.checkpoint", "checkpoint") as saved:
            return saved[0]["run"]["history"]["figures"]["loss"]

    shutil.copy(release / "table.checkpoint", tmp_path)
    before = losses()
    predicted = programs.train_on_table(tmp_path)["price"]
    assert losses()[:3] == before != losses()
    # Hundreds of updates follow, in which another processor's rounding grows.
    assert_close(predicted, np.array(stored(release, "table")["price"]), 1e-3)


def accepts(new, old):
    """Whether every call that fits the `old` arguments fits the `new`, with the same defaults."""
    positional = [each for each in old if "POSITIONAL" in each[1]]
    named = {name: default for name, kind, default in new if "POSITIONAL_ONLY" not in kind}
    added = [each for each in new if each[0] not in {name for name, _, _ in old}]
    return (
        [each[:2] for each in new[: len(positional)]] == [each[:2] for each in positional]
        and all(name in named and default in (None, named[name]) for name, _, default in old)
        and all(default or kind.startswith("VAR") for _, kind, default in added)
    )


@each_release
def test_every_name_in_the_manual_keeps_its_arguments(release):
    present, shown = programs.signatures(), programs.names_in_the_manual()
    recorded = {name: old for name, old in stored(release, "signatures").items() if name in shown}
    assert len(recorded) > 200
    for name, old in recorded.items():
        assert accepts(present[name], old), name


def test_a_changed_argument_is_noticed():
    x, axis = ["x", "POSITIONAL_OR_KEYWORD", None], ["axis", "KEYWORD_ONLY", "0"]
    assert accepts([x, axis, ["new", "KEYWORD_ONLY", "1"]], [x, axis])
    others = [x], [["y", *x[1:]], axis], [x, [*axis[:2], "1"]], [x, axis, ["new", axis[1], None]]
    assert not any(accepts(new, [x, axis]) for new in others)


class PathRecorder(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("dunnock"):
            self.paths.add(module)
        return super().find_class(module, name)


@pytest.mark.filterwarnings("ignore:The loss had not converged")
@pytest.mark.parametrize("name", programs.PICKLES)
def test_a_new_pickle_names_only_public_modules(name):
    make, use = programs.PICKLES[name]
    original = make()
    recorder = PathRecorder(io.BytesIO(pickle.dumps(original)))
    recorder.paths = set()
    assert_agrees(cases.plain(use(recorder.load())), cases.plain(use(original)))
    public = {each.rpartition(".")[0] for each in programs.public_names()}
    assert recorder.paths <= {
        re.sub("^(dn\\b\\.?)?", "dunnock.", each).rstrip(".") for each in public
    }


@pytest.mark.slow
def test_old_and_new_pickles_open_in_a_process_that_has_imported_nothing(tmp_path):
    (tmp_path / "new").write_bytes(pickle.dumps(programs.public_names()))
    script = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    for path in (tmp_path / "new", RELEASES[0] / "names.pickle"):
        assert int(run_python("-c", script, path).stdout) > 150
