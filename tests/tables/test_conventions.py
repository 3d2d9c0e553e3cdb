"""Nothing in a table is misread, lost or renamed, in training or afterwards."""

import datetime
import decimal
import gzip
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock import tables
from dunnock.tables import TableWarning, training
from dunnock.tables.reading.conventions import Conventions, Edition, Options
from dunnock.tables.reading.table import opened

pytestmark = pytest.mark.filterwarnings("error")


def train(table, target="y", **options):
    return tables.train(table, target, **{"progress": False, "layers": [], "epochs": 1} | options)


def labels(model):
    return model.metadata["table"]["targets"][0]["labels"]


@pytest.fixture
def file(tmp_path):
    def write(*lines):
        (tmp_path / "t.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return tmp_path / "t.csv"

    return write


@pytest.fixture
def frame(rng):
    size = rng.uniform(1, 3, 30).round(2)
    return pd.DataFrame({"size": size, "plan": ["€5 “a”", "café"] * 15, "y": 2 * size})


def assert_read_as(model, table, **columns):
    assert_identical(tables.predict(model, table), tables.predict(model, pd.DataFrame(columns)))


@pytest.mark.parametrize("option", [None, ","])
def test_the_decimal_mark_is_remembered(file, tmp_path, option):
    rows = [f"{n}.250;{n},5;{n}" for n in range(10, 30)]
    train(file("a;b;y", *rows), decimal=option).save(tmp_path / "m.safetensors")
    model = dn.load(tmp_path / "m.safetensors")
    assert_read_as(model, file("a;b", "1.500;3"), a=[1500], b=[3])
    assert_read_as(model, file("a;b", "1,500;3"), a=[1.5], b=[3])
    # A file that shows another mark is believed.
    assert_read_as(model, file("a,b", "1.500,2.5"), a=[1.5], b=[2.5])


def test_thousands_that_training_never_saw_are_pointed_out(file):
    model = train(file("a;y", *(f"{n},5;{n}" for n in range(10, 30))))
    with pytest.warns(TableWarning, match="'1.500' is read as having thousands"):
        assert_read_as(model, file("a", "1.500"), a=[1500])


def test_each_column_remembers_its_own_mark(file):
    model = train(file("a;b;y", *(f"{n},5;{n}.5;{n}" for n in range(10, 30))))
    assert_read_as(model, file("a;b", "1,500;2.5"), a=[1.5], b=[2.5])


@pytest.mark.parametrize(
    ("form", "day"), [("{}/01/2024", "2024-04-03"), ("01/{}/2024", "2024-03-04")]
)
def test_the_order_of_day_and_month_is_remembered(file, form, day):
    model = train(file("day,y", *(f"{form.format(n)},{n}" for n in range(10, 30))))
    assert_read_as(model, file("day", "03/04/2024"), day=[day])


def test_a_number_may_stand_for_a_gap(file):
    model = train(
        file("a,y", *(f"{n if n % 3 else -999},{n}" for n in range(10, 40))), missing=-999
    )
    assert model.metadata["table"]["inputs"][0]["fill"] > 10
    assert_read_as(model, file("a", "-999.0", "NA", "2"), a=[np.nan, -999, 2])
    assert_read_as(model, pd.DataFrame({"a": [-999]}), a=[np.nan])


def test_every_row_gets_a_prediction(file, frame):
    warnings.filterwarnings("ignore", ".*unlike in training")
    model, path = train(frame), file("Title", "size,plan", "1,café", ",", "", "2,café", ",")
    assert_read_as(model, path, size=[1, None, 2], plan=["café", None, "café"])
    assert tables.predict(model, path, row_numbers=True)["row"].tolist() == [1, 2, 4]
    assert tables.predict(model, frame[5:8], row_numbers=True)["row"].tolist() == [1, 2, 3]
    path = file("size", "1", "", '""', "2")
    assert_read_as(train(frame[["size", "y"]]), path, size=[1, None, None, 2])


@pytest.mark.parametrize(
    ("last", "rows"),
    [
        ("Total,66,132", 11),
        ("Average,6.0001,", 11),
        (",66,132", 11),
        ("TOTAL:,1,2", 11),
        ("Total Energies,6,12", 12),
    ],
)
def test_a_row_of_totals_is_left_out(file, last, rows):
    path = file("shop,x,y", *(f"{'ab'[n % 2]},{n},{2 * n}" for n in range(1, 12)), last)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert opened(path, ["y"], Options()).rows == rows
    assert ["in row 12" in str(each.message) for each in caught] == [True] * (12 - rows)


def test_subtotals_keep_their_place_among_the_predictions(file):
    path = file("a,x", "p,1", "p,2", "p Total,3", "q,4", "q,6", "q Total,10", "Grand Total,13")
    with (
        pytest.warns(TableWarning, match="in rows 3, 6, 7"),
        opened(path, ["x"], Options(), every_row=True) as table,
    ):
        np.testing.assert_array_equal(table.columns["x"].numbers(), [1, 2, np.nan, 4, 6])


def test_the_unit_is_remembered(file):
    model = train(file("a,y", *(f"{n}%,{n}" for n in range(10, 30))))
    assert_read_as(model, file("a", "50 %"), a=[0.5])
    for cell, message in {"$50": "another unit than training's: %", "50": "add the % sign"}.items():
        with pytest.raises(ValueError, match=message):
            tables.predict(model, file("a", cell))


def test_times_with_and_without_a_zone_are_not_compared(frame):
    times = pd.Series(pd.date_range("2024-01-01", periods=30, freq="h", tz="Asia/Tokyo"))
    model = train(frame.assign(t=times), split="random")
    assert_read_as(model, frame.assign(t=times), **frame, t=times.dt.tz_convert("Europe/Oslo"))
    with pytest.raises(ValueError, match="no time zone, unlike training's"):
        tables.predict(model, frame.assign(t=times.dt.tz_localize(None)))


def test_a_file_may_have_no_header(file, frame):
    path = file(frame.to_csv(header=False, index=False))
    model = train(path, "column3", header=False)
    saved = model.metadata["table"]
    assert saved["training_rows"] + saved["validation_rows"] == 30
    assert_read_as(model, file("1.5,café"), column1=[1.5], column2="café")
    named = train(frame)
    found = tables.predict(named, file("1,5;café;0", "2,5;café;0"), header=False)
    assert_identical(
        found, tables.predict(named, pd.DataFrame({"size": [1.5, 2.5], "plan": "café"}))
    )
    with pytest.raises(ValueError, match="needs the 3 that training had"):
        tables.predict(named, file("1"), header=False)
    with pytest.raises(ValueError, match=r"no column .*--no-header"):
        tables.predict(named, file("1.5,café", "2.5,café"))


def test_data_is_not_taken_for_the_header_in_silence(file):
    rows = [f"{n}.5,{'ab'[n % 2]}" for n in range(20)]
    with pytest.warns(TableWarning, match="'0.5' and 'a', looks like a row of data"):
        train(file(*rows), "a")
    with pytest.warns(TableWarning, match="leaves out 1 row above it"):
        train(file(*rows), "b", header=True)
    train(file("0,1", *rows), "1")  # As pandas writes a frame with no names.


def test_a_label_may_be_spelled_like_a_gap(file):
    frame = pd.DataFrame({"x": np.arange(30.0), "y": ["EU", "NA", "null"] * 10})
    path = file(frame.to_csv(index=False))
    for model in (train(frame), train(path, missing="")):
        assert labels(model) == ["EU", "NA", "null"]
        assert tables.evaluate(model, path) == tables.evaluate(model, frame)
    with pytest.warns(TableWarning, match="If 'null' is a label"):
        assert labels(train(file(frame.to_csv(index=False)))) == ["EU", "NA"]
    with pytest.warns(TableWarning, match="If 'NA' is a label"):
        assert labels(train(file("x,y", *["1,YES", "2,NO", "3,NA"] * 9))) == ["NO", "YES"]


def test_what_was_a_gap_in_training_stays_one(file):
    model = train(file("a,y", *(f"{['p', 'q', 'NA'][n % 3]},{n}" for n in range(10, 40))))
    assert_read_as(model, pd.DataFrame({"a": ["NA"]}), a=[None])


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["1", "1.00", "+1", "2", "2.0"], ["1", "2"]),
        (["sold", "sold", "SOLD", "Sold.", "no", "no", "No"], ["no", "sold"]),
        (["m"] * 10 + ["M", "f"], ["f", "m"]),
        (["007", "008"], ["007", "008"]),
        (["9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
    ],
)
def test_spellings_of_one_label_are_one_class(file, spellings, expected):
    path = file("x,y", *(f"{n}.5,{label}" for n, label in enumerate(spellings * 6)))
    model = train(path, task="classification")
    assert labels(model) == expected
    assert "log_loss" in tables.evaluate(model, path)["y"]  # Every spelling is a known label.


@pytest.mark.parametrize("spellings", [["1.1", "1.10", "2"], ["007", "7", "8"], ["AA", "Aa", "aa"]])
def test_classes_that_may_be_one_are_refused_until_they_are_kept(file, spellings):
    path = file("x,y", *(f"{n}.5,{label}" for n, label in enumerate(spellings * 6)))
    with pytest.raises(ValueError, match=r"Column 'y', row \d .*may be the class.*`keep`"):
        train(path, task="classification")
    assert labels(train(path, task="classification", keep="y")) == spellings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_decides_the_encoding(frame, tmp_path, encoding):
    frame.to_csv(path := tmp_path / "t.csv", index=False, encoding=encoding)
    for options in ({}, {"encoding": "cp1252"}):
        assert_identical(train(path, **options).get_weights(), train(frame).get_weights())


def test_a_workbooks_errors_and_merged_cells_are_not_gaps(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [[], [None, "a", "b"], [None, "p", 1], [None, None, "#DIV/0!"], [None, "q", 3]]:
        book.active.append(row)
    book.active.merge_cells("B3:B4")
    book.save(path := tmp_path / "t.xlsx")
    with opened(path, ["a"], Options()) as table:
        assert table.columns["a"].labels.codes.tolist() == [0, 0, 1]
        for read in (table.columns["b"].numbers, lambda: table.columns["b"].matched(["1"])):
            with pytest.raises(ValueError, match="row 2: '#DIV/0!'"):
                read()


@pytest.mark.parametrize(("error", "shown"), [("#DIV/0!", "#DIV/0!"), ("Err:502", "#ERROR!")])
def test_an_opendocument_sheets_errors_are_not_gaps(tmp_path, error, shown):
    text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    number = '<table:table-cell office:value-type="float" office:value="3"/>'
    failed = (
        '<table:table-cell office:value-type="string" office:string-value="" '
        f'calcext:value-type="error"><text:p>{error}</text:p></table:table-cell>'
    )
    rows = [text.format("a") + text.format("b"), "<table:table-cell/>" + number, number + failed]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="Data">{body}</table:table>')
    with opened(path, ["a"], Options()) as table:
        np.testing.assert_array_equal(table.columns["a"].numbers(), [np.nan, 3])
        for read in (table.columns["b"].numbers, lambda: table.columns["b"].matched(["3"])):
            with pytest.raises(ValueError, match=f"row 2: '{shown}'"):
                read()
    with opened(path, ["a"], Options(), Conventions(edition=Edition.SECOND)) as table:
        np.testing.assert_array_equal(table.columns["b"].numbers(), [3, np.nan])


def test_a_number_for_gaps_is_found_in_float32():
    frame = pd.DataFrame({"a": np.array([1.5, 999.9], "float32")})
    with opened(frame, ["a"], Options.of("999.9")) as table:
        np.testing.assert_array_equal(table.columns["a"].numbers(), [1.5, np.nan])


@pytest.mark.parametrize(("edition", "count"), [(Edition.FIRST, 5), (Edition.SECOND, 4)])
@pytest.mark.filterwarnings("ignore::dunnock.tables.TableWarning")
def test_a_checkpoint_keeps_the_rules_of_its_release(file, tmp_path, monkeypatch, edition, count):
    versions = ["1.1", "1.10", "1.2", "3", "4"] * 8
    path = file("id,v,y", *(f"{n},{v},{n % 7}.5" for n, v in enumerate(versions)))
    options = {"categorical": "v", "checkpoint": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr(training, "Conventions", lambda **_: Conventions(edition=edition))
        train(path, **options)
    saved = train(path, **options, epochs=2).metadata["table"]
    assert [each["name"] for each in saved["inputs"]] == ["id", "v"] and saved["epochs"] == 2
    assert len(saved["inputs"][1]["labels"]) == count


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "gb18030", "mac_roman"])
def test_any_encoding(frame, tmp_path, encoding):
    path = tmp_path / "t.csv.gz"
    path.write_bytes(gzip.compress(frame.to_csv(index=False).encode(encoding)))
    model = train(path, encoding=encoding)
    assert_identical(model.get_weights(), train(frame).get_weights())
    with pytest.raises(ValueError, match=f"trained on {encoding} text"):
        tables.predict(model, path)


def test_a_workbook(frame, tmp_path):
    pytest.importorskip("openpyxl")
    frame = frame.assign(day=pd.date_range("2024-01-01", periods=30, freq="30h"), ok=frame.y > 4)
    frame[2024] = np.where(frame.ok, 1.234, np.nan)
    with pd.ExcelWriter(path := tmp_path / "book.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        frame[["size"]].to_excel(book, sheet_name="Sizes", index=False)
    model = train(path, decimal=",")  # A cell that is typed as a number has no decimal mark.
    assert_identical(model.get_weights(), train(frame).get_weights())
    assert_close(tables.predict(model, path)["y"], tables.predict(model, frame)["y"])
    with pytest.raises(ValueError, match="in the sheet 'Data' or 'Sizes'"):
        train(path, "size")
    assert train(path, "size", sheet="data").metadata["table"]["training_rows"] == 24


COUNTS = np.arange(30) % 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pd.cut(COUNTS, 3), "category"),
        (pd.Categorical(COUNTS), "category"),
        (pd.PeriodIndex.from_ordinals(COUNTS, freq="M"), "category"),
        (pd.to_timedelta(COUNTS, "h"), "number"),
        (pd.array([1, None, 3] * 10, "Int64"), "number"),
        (pd.array([1, None, 3] * 10, "Float32"), "number"),
        (pd.array([True, None, False] * 10, "boolean"), "category"),
        (pd.arrays.SparseArray(COUNTS * 1.0, fill_value=0), "number"),
        (COUNTS.astype("float16"), "number"),
        (COUNTS * 1j, "category"),
        ([decimal.Decimal(int(n)) for n in COUNTS], "number"),
        ([datetime.date(2024, 1, n + 1) for n in COUNTS], "date"),
        ([datetime.time(n) for n in COUNTS], "category"),
        ([[n] for n in COUNTS], "category"),
        ([b"a", "b", 3] * 10, "category"),
        ([1, "2.5", None] * 10, "number"),
    ],
)
def test_any_pandas_type(values, kind):
    frame = pd.DataFrame({"a": values, "y": np.arange(30.0) + 5})
    model = train(frame)
    assert model.metadata["table"]["inputs"][0]["kind"] == kind
    assert len(set(tables.predict(model, frame)["y"])) == 3


def test_codes_that_are_mostly_digits_are_left_out(frame):
    codes = [f"QX {n}" if n % 4 == 0 else str(n) for n in range(70001, 70031)]
    with pytest.warns(TableWarning, match="'code' has other text in nearly every row"):
        train(pd.concat([frame] * 2).assign(code=codes + [f"1{code}" for code in codes]))


def test_what_is_not_a_table_says_why(tmp_path, file):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        train(tmp_path)
    for name in ("a.xlsx", "a.parquet", "a.gz"):
        (tmp_path / name).write_text("x,y")
        with pytest.raises(ValueError, match=f"Can't read .*{name}"):
            train(tmp_path / name)
    with pytest.raises(ValueError, match="unknown encoding"):
        train(file("x,y"), encoding="klingon")


def recordings(rng):
    """Each recording has an offset that gives it away, and a label that nothing predicts."""
    number = np.repeat(np.arange(40), 20)
    signal = rng.standard_normal((40, 3))[number] + rng.normal(0, 0.01, (800, 3))
    label = rng.choice(["a", "b"], 40)[number]
    return pd.DataFrame(signal, columns=list("uvw")).assign(take=number, y=label)


@pytest.mark.parametrize("options", [{"layers": [64, 64]}, {"layers": None}])
def test_a_group_stays_on_one_side(rng, options):
    frame, options = recordings(rng), options | {"epochs": 15, "rate": 0.02}
    leaky = train(frame, ignore="take", split="random", **options).metadata["table"]
    honest = train(frame, group="take", **options).metadata["table"]
    assert leaky["validation"]["y"]["accuracy"] > 0.9
    assert honest["validation"]["y"]["accuracy"] < 0.8
    assert [each["name"] for each in honest["inputs"]] == list("uvw")
    with pytest.raises(ValueError, match="too few groups in 'take'"):
        train(frame.assign(take=1), group="take", **options)
