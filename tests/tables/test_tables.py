"""Reading tables as people save them, and learning from them."""

import csv
import gzip
import io
import re
import tracemalloc
import warnings

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import assert_close, assert_identical, mlp, shared

import dunnock as dn
from dunnock import tables
from dunnock.tables.reading.conventions import Options
from dunnock.tables.reading.table import opened
from dunnock.tables.recipes.perceptron import Plateaus

pytestmark = pytest.mark.filterwarnings("error")

SAMPLES = {"penguins": ("species", ",", 8), "winequality-white": ("quality", ";", 120)}


def train(table, target, **options):
    return tables.train(table, target, **{"progress": False, "layers": [8], "epochs": 2} | options)


def column(tmp_path, text, decimal=None):
    """The kind and the values of column "a" in a file."""
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    with opened(tmp_path / "t.csv", ["a"], Options(decimal)) as table:
        [found] = table.require(["a"])
        if found.kind == "category":
            return [found.labels.names[n] if n >= 0 else None for n in found.labels.codes]
        return found.numbers() if found.kind == "number" else found.days()


@pytest.fixture
def frame(rng):
    size = rng.uniform(1, 3, 200)
    colour = rng.choice(["red", "green", "blue"], 200)
    price = 1000 * size + 500 * (colour == "red")
    return pd.DataFrame({"size": size, "colour": colour, "price": price})


@pytest.mark.parametrize(
    ("name", "target", "passes"),
    [
        ("penguins", "species", lambda found: found["accuracy"] >= 0.97),
        ("winequality-white", "quality", lambda found: found["rmse"] <= 0.73),
        ("phoneme", "oral", lambda found: found["log_loss"] <= 0.3),
    ],
)
@pytest.mark.slow
def test_the_defaults_do_well_on_rows_that_training_never_saw(name, target, passes):
    whole = pd.read_csv(shared(f"data/tables/{name}.csv"), sep=None, engine="python")
    whole = whole.drop_duplicates()  # Or a quarter of the wines to test would have been trained on.
    test = whole.sample(frac=0.2, random_state=0)
    model = tables.train(whole.drop(test.index), target, progress=False)
    with warnings.catch_warnings(action="ignore", category=tables.TableWarning):
        found = tables.evaluate(model, test)[target]
        predicted = tables.predict(model, test)[target]
    assert passes(found)
    assert passes(model.metadata["table"]["validation"][target])
    if "accuracy" in found:
        assert found["accuracy"] == metrics.accuracy_score(test[target], predicted)
    else:
        assert found["r2"] == pytest.approx(metrics.r2_score(test[target], predicted))
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(test[target], predicted))


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def each_cell(rows, change):
    return [list(map(change, row)) for row in rows]


def european(rows):
    return written(each_cell(rows, lambda cell: cell.replace(".", ",")), delimiter=";")


WAYS = {
    "semicolons": lambda rows: written(rows, delimiter=";"),
    "tabs and quotes": lambda rows: written(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "decimal commas": european,
    "BOM and CRLF": lambda rows: "\ufeff" + written(rows, lineterminator="\r\n"),
    "mixed line ends": lambda rows: written(rows[:5], lineterminator="\r\n") + written(rows[5:]),
    "empty rows": lambda rows: written([*rows[:3], [], ["  "], *rows[3:], [""] * len(rows[0]), []]),
    "a title": lambda rows: "Results, 2024\n# By: us\n\n" + european(rows),
    "a padded title": lambda rows: written([["Results"] + [""] * (len(rows[0]) - 1), *rows]),
    "empty for NA": lambda rows: written(each_cell(rows, lambda cell: cell.replace("NA", ""))),
    "stray spaces": lambda rows: written(each_cell(rows, lambda cell: f" {cell}\u00a0")),
    "capitals": lambda rows: written([[name.upper() for name in rows[0]], *rows[1:]]),
    "another order": lambda rows: written([[*row[::-1], ""] for row in rows]),
}


@pytest.fixture(scope="module", params=SAMPLES)
def sample(request, tmp_path_factory):
    target, separator, every = SAMPLES[request.param]
    with shared(f"data/tables/{request.param}.csv").open() as file:
        header, *rows = csv.reader(file, delimiter=separator)
    rows = [header, *rows[3::every]]
    path = tmp_path_factory.mktemp("sample") / "clean.csv"
    path.write_text(written(rows))
    model = train(path, target)
    return rows, target, model, tables.predict(model, path)


@pytest.mark.parametrize("way", WAYS)
def test_a_file_gives_the_same_result_however_it_was_saved(sample, way, tmp_path):
    rows, target, model, predicted = sample
    path = tmp_path / "copy [2].csv"
    path.write_bytes(WAYS[way](rows).encode())
    assert_identical(tables.predict(model, path), predicted)
    assert_identical(train(path, target).get_weights(), model.get_weights())


def test_every_kind_of_source_gives_the_same_result(frame, tmp_path):
    frame.loc[:9, "size"], frame.loc[5:15, "colour"] = np.nan, None
    frame.to_csv(tmp_path / "t.csv", index=False, encoding="utf-16")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
    with duckdb.connect() as database:
        database.register("frame", frame)
        database.execute(f"COPY frame TO '{tmp_path / 't.parquet'}'")
    model = train(frame, "price")
    for name, encoding in [("t.csv", "utf-16"), ("t.csv.gz", "utf-8"), ("t.parquet", "utf-8")]:
        again = train(tmp_path / name, "price", encoding=encoding)
        assert_identical(again.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1e3,x\n+2,x\nNA,x\n?,x\n,x\n", [1000, 2, np.nan, np.nan, np.nan]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", [1.5, 3.5]),
        ("a;b\n1,001;0,5\n1,002;2\n", [1.001, 1.002]),
        ("a;b\n3.750;0,5\n3.800;2\n", [3750, 3800]),
        ('a,b\n"3,750",0.5\n"3,800",2\n', [3750, 3800]),
        ("a;b\n1.234,5;x\n7;x\n", [1234.5, 7]),
        ("a,b\n1.234,2\n", [1.234]),
        ("a,b\n1970-01-02,x\n1970-01-03 12:00,x\n", [1, 2.5]),
        ("a,b\n02/01/1970,x\n31/01/1970,x\n", [1, 30]),
        ("a,b\n1/2/1970,x\n1/31/1970,x\n", [1, 30]),
        ('a,b\n"x, ""y""\nz",1\nNone,1\nn/a,1\n5" disk,1', ['x, "y" z', "None", None, '5" disk']),
        ("a,b\ne\u0301,1\n\u00e9,1\n", ["\u00e9", "\u00e9"]),
        ("a,b\n1970/1/2 1:30 PM,x\n2-Jan-1970,x\n1970-01-02T06:00:00.0Z,x\n", [1.5625, 1, 1.25]),
        ("a\n1,5\n2,5\n", [1.5, 2.5]),
        ("a,b\n10.0.0.1,1\n10.0.0.2,1\n", ["10.0.0.1", "10.0.0.2"]),
        ("a,b\n7,1\n8,1\n9,1\nC1,1\nQX 2,1\n85A,1\n", ["7", "8", "9", "C1", "QX 2", "85A"]),
        ("a;b\n1\xa0234,5;x\n\u22127;x\n", [1234.5, -7]),
        ("a,b\n12%,x\n-0.5 %,x\n", [0.12, -0.005]),
        ('a,b\n"$1,200.50",x\n($6),x\n', [1200.5, -6]),
        ("a,b\n" + "".join(f"{n} kg,x\n" for n in range(10)), range(10)),
        ("a,b\n1st,x\n3rd,x\n3rd,x\n", ["1st", "3rd", "3rd"]),
        ("a,b\n1/2/70,x\n1/31/70,x\n1/1/00,x\n", [1, 30, 10957]),
        ("a,b\n1.2.10,x\n1.2.11,x\n", ["1.2.10", "1.2.11"]),
        ('a,b\n"to me\nand, you",1\n', ["to me and, you"]),
        pytest.param(f"a,b\n1,{'x' * 140_000}\n", [1], id="a long cell"),
        ("a,b\n1_2,1\n1_3,1\n", ["1_2", "1_3"]),
    ],
)
def test_cells(tmp_path, text, expected):
    np.testing.assert_array_equal(column(tmp_path, text), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,x\n2O,x\n3,x\n", "Column 'a', row 2: '2O' is not a number"),
        ("a,b\n1,x\n2,x\n3,x\n4 kg,x\n5kg,x\n<6,x\n", "row 4 (and 2 others): '4 kg' is not"),
        ("a,b\n1,x\n\n,\n2O,x\n3,x\n", "row 4: '2O'"),
        ("a,b\n1,x\ninf,x\n", "'inf' is not a number"),
        ("a,b\n$5,x\n$6,x\n7%,x\n", "row 3: '7%' is not a number in $"),
        ("a,b\n950,x\n1.200,x\n", "'1.200' may have decimals or thousands"),
        ("a;b\n1.234;x\n", "'1.234' may have decimals or thousands"),
        ("a,b\n1/31/55,x\n", "may be in either century"),
        ("a,b\n24/01/31,x\n24/02/01,x\n", "may have the year first"),
        ("a,b\n2024-01-01 10:00+01:00,x\n2024-01-01 10:00,x\n", "row 2: '2024-01-01 10:00' has no"),
        ("a;b\n1,5;x\n2,5;x\n3.5;x\n", "row 3: '3.5' is not a number"),
        ("a;b\n1,234;x\n2,500;x\n", "'1,234' may have decimals or thousands"),
        ("a;b\n0.99;x\n1,001;x\n", "'1,001' may have decimals or thousands"),
        ("a,b\n01/02/2024,x\n", "may have the day or the month first"),
        ("a,b\n2024-01-01,x\n2024-01-02,x\nTotal,x\n", "row 3: 'Total' is not a date"),
        ("a,b\n1,2\n3\n", "The header has 2 cells, but row 2 below it has 1"),
        ("a,b\n" + "1,2\n" * 3000 + "1,5,2,5\n", "row 3001 below it has more"),
        ("a,a\n1,2\n", "Two columns are named 'a'"),
        ("b;c\n1,5;2,5\n", "no column 'a'. It has 'b' and 'c'"),
        ("", "is empty"),
        ("\n\n", "is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        column(tmp_path, text)


@pytest.mark.parametrize("end", ["", '6,w"\n7,v\n'])
def test_an_open_quote_does_not_swallow_rows_silently(tmp_path, end):
    with pytest.raises(ValueError, match="quote on line 3 of the file is left open"):
        column(tmp_path, 'a,b\n1,2\n3,"x\n4,y\n5,z\n' + end)


def test_times_with_a_zone_are_in_utc(tmp_path):
    frame = pd.DataFrame({"a": pd.date_range("1970-01-02", periods=2, tz="Asia/Tokyo"), "b": 0})
    with opened(frame, [], Options()) as table:
        assert table.columns["a"].days().tolist() == [0.625, 1.625]
    assert column(tmp_path, frame.to_csv(index=False)).tolist() == [0.625, 1.625]
    assert frame.a.dt.tz is not None


def test_the_decimal_mark_can_be_given(tmp_path):
    assert column(tmp_path, "a;b\n1,234;x\n", ",") == [1.234]
    assert column(tmp_path, "a;b\n1,234;x\n", ".") == [1234]


@pytest.mark.parametrize(
    ("values", "options", "kind"),
    [
        (["a", "b", "c"], {}, "classification"),
        ([-1, 1], {}, "classification"),
        (range(10), {}, "classification"),
        (range(3, 10), {}, "regression"),
        ([0.5, 1.5, 4], {}, "regression"),
        (range(10), {"task": "regression"}, "regression"),
        (range(3, 10), {"task": "classification"}, "classification"),
    ],
)
def test_the_task_follows_the_target(frame, values, options, kind, monkeypatch):
    monkeypatch.setattr(
        "dunnock.tables.recipes.perceptron.fit", lambda schema, *_: pytest.fail(str(schema))
    )
    with pytest.raises(pytest.fail.Exception, match=rf"Target +y +{kind}"):
        train(frame.assign(y=np.resize(list(values), 200)), "y", **options)


def test_several_targets_in_their_own_units(frame, tmp_path):
    frame = frame.assign(
        price=frame.price + 1e12, large=frame["size"] > 2, size=frame["size"] + 1e9
    )
    train(frame, ["price", "large"], epochs=150).save(tmp_path / "model.safetensors")
    found = tables.predict(tmp_path / "model.safetensors", frame[["colour", "size"]])
    assert list(found) == ["price", "large", "large=false", "large=true"]
    assert np.abs(found["price"] - frame.price).mean() < 0.25 * frame.price.std()
    assert np.mean(found["large"] == frame.large) > 0.9
    assert_close(found["large=false"] + found["large=true"], np.ones(200))


def test_learns_from_gaps_dates_and_many_categories(rng):
    shop, gap = rng.integers(0, 60, 2000), rng.random(2000) < 0.3
    day = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, 2000), "D"))
    sales = rng.standard_normal(60)[shop] + 2 * gap + 2 * (day.dt.day_of_week >= 5)
    stock = np.where(gap, np.nan, rng.random(2000))
    frame = pd.DataFrame({"shop": shop, "day": day, "stock": stock, "sales": sales})
    model = train(frame, "sales", categorical="shop", layers=[32], epochs=30)
    assert model.metadata["table"]["validation"]["sales"]["r2"] > 0.95
    with pytest.warns(tables.TableWarning, match="'shop' has '99'"):
        assert np.isfinite(tables.predict(model, frame[:3].assign(shop=99))["sales"]).all()


def test_what_is_left_out_is_reported(frame):
    frame = frame.assign(id=[f"n{n}" for n in range(200)], same=1.0, nothing=None, leak=frame.price)
    frame.loc[:2, "price"], frame.loc[9, "colour"] = np.nan, "Red"
    with pytest.warns(tables.TableWarning) as caught:
        saved = train(frame, "price", ignore="leak").metadata["table"]
    said = " ".join(str(each.message) for each in caught)
    for phrase in (
        "3 rows with no value",
        "'id' has other",
        "'same' has the same",
        "'nothing' has no",
    ):
        assert phrase in said
    assert saved["inputs"][0]["labels"] == ["blue", "green", "red"]
    assert [each["name"] for each in saved["inputs"]] == ["colour", "size"]
    assert saved["training_rows"] + saved["validation_rows"] == 197


def test_new_rows_may_be_unlike_the_old(frame):
    model = train(frame, "price")
    new = pd.DataFrame({"Colour": ["RED", "red", "teal"], "size": [2, 2, 2], "other": 0})
    with pytest.warns(tables.TableWarning, match="'Colour' has 'teal'"):
        prices = tables.predict(model, new)["price"]
    assert prices[0] == prices[1] != prices[2]
    with pytest.warns(tables.TableWarning, match="'colour' has no value in 3 rows"):
        assert tables.predict(model, new.assign(Colour=None))["price"][2] == prices[2]
    assert tables.predict(model, new[:0])["price"].shape == (0,)
    with pytest.raises(ValueError, match="no column 'size'"):
        tables.predict(model, new[["Colour"]])
    with pytest.raises(ValueError, match="not trained from a table"):
        tables.predict(dn.Model(mlp(1), dn.Input(2)), new)


def test_an_interrupted_run_resumes_exactly(frame, tmp_path, monkeypatch):
    options = {"epochs": 300, "rate": 0.1, "checkpoint": tmp_path / "run"}
    whole, record = train(frame, "price", **options | {"checkpoint": None}), Plateaus.record
    epochs = iter(range(whole.metadata["table"]["epochs"] - 5))

    def interrupt(self, loss):
        record(self, loss)
        if next(epochs, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plateaus, "record", interrupt)
        train(frame, "price", **options)
    resumed = train(frame, "price", **options)
    assert resumed.metadata == whole.metadata
    assert whole.metadata["table"]["epochs"] < 300
    assert_identical(resumed.get_weights(), whole.get_weights())
    with pytest.raises(ValueError, match="from another table"):
        train(frame.assign(price=-frame.price), "price", **options)


def test_memory_grows_with_the_rows(frame):
    peaks, options = [], {"epochs": 1, "batch_size": 256}
    train(frame, "price", **options)  # Compiling doesn't count.
    for copies in (10, 100):
        large = pd.concat([frame] * copies)
        tracemalloc.start()
        train(large, "price", **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 12 * peaks[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cost"}, "no column 'cost'"),
        ({"target": ["price", "Price"]}, "the same column"),
        ({"ignore": ["size", "colour"]}, "no column to predict from"),
        ({"task": "classification"}, "too many to be classes"),
        ({"target": "colour", "task": "regression"}, "is not a number"),
        ({"validation": 1}, "between 0 and 1"),
        ({"layers": [0]}, "width"),
        ({"rate": float("nan")}, "rate"),
    ],
)
def test_bad_options(frame, options, message):
    with pytest.raises(ValueError, match=message):
        train(frame, **{"target": "price"} | options)
