"""The API reference, and the table for people who come from other libraries."""

import re
import runpy

import pytest
from support import ROOT

import dunnock as dn


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs/reference.py"))["reference"]


def test_the_reference_is_current(reference):
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert page == reference(), "Run `make docs`. A line that goes may break a user's program."
    assert not re.search(r"0x[0-9a-f]{6}|<[\w.]+ object|functools\.partial", page)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (dn.exp, "dn.exp"),
        (dn.Model.seed, "dn.Model.seed"),
        (dn.Trainer.fit, "dn.HessianFree.fit"),
        (dn.nn.init.he, "nn.init.he"),
        (dn.nn.Residual, "nn.Residual"),
    ],
)
def test_a_public_name_needs_a_docstring(reference, monkeypatch, value, name):
    monkeypatch.setattr(value, "__doc__", None)
    with pytest.raises(ValueError, match=f"{name} is public"):
        reference()


def test_the_table_of_tasks_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, namespace = (ROOT / "docs/coming-from.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    table = page.partition("## Tasks")[2].partition("\n## ")[0]
    cells = re.findall(r"([^|]*)\|$", table, re.MULTILINE)
    expressions = re.findall(r"`(.*?)`", "".join(cells))
    assert len(expressions) > 30
    for expression in expressions:
        eval(expression, namespace)
