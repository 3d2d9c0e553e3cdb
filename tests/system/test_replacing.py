"""What replacing a file keeps of it."""

import os

import pytest

import dunnock as dn


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    model, path, plain = (
        dn.Model(dn.nn.Dense(1), dn.Input(1)),
        tmp_path / "m.safetensors",
        tmp_path / "plain",
    )
    model.save(path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o640
