"""A column means the same at every call, or is refused by name."""

import datetime
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_artl.data import columns, fields
from keras_artl.data.reading import read_source
from keras_artl.diagnostics.labels import RowLabels
from keras_artl.saving import format
from tests.helpers import fitted, fixed
from tests.test_inputs import pose

DAYS = pd.Series(pd.date_range("2026-01-01", periods=12))
Y = np.arange(12.0)


def packed(trained_on, new):
    """Returns what the network gets for new values of a column."""
    encoder = pose(pd.DataFrame({"c": trained_on}), np.arange(len(trained_on))).encoder
    values = fields.read(encoder.fields, {"c": new})
    return encoder.pack(encoder.tensors(values, slice(None))).numpy()


@pytest.mark.parametrize(
    ("first", "second"),
    [(True, False), (np.float32(0.1), np.float32(0.2)), (10**17 + 1, 10**17 + 2), (3, 4)],
)
@pytest.mark.parametrize("gap", [[], [None]])
def test_levels_match_by_value_in_any_company(first, second, gap):
    trained_on = pd.Categorical([first, second, *gap] * 4)
    alone = packed(trained_on, pd.Series(pd.Categorical([first, second])))
    assert sorted(alone[:, 0]) == [len(gap), len(gap) + 1]
    for new in (
        pd.Series(pd.Categorical([first, second, None])),
        pd.Series([first, second]),
        pd.Series([first, second, None], dtype=object),
        np.array([first, second]),
        [first, second, None],
    ):
        np.testing.assert_array_equal(packed(trained_on, new)[:2], alone)


def test_zero_and_one_match_boolean_levels():
    trained_on = pd.Categorical([True, False] * 4)
    np.testing.assert_array_equal(packed(trained_on, [0, 1.0]), packed(trained_on, [False, True]))


@pytest.mark.parametrize(
    ("trained_on", "new", "message"),
    [
        (DAYS.dt.tz_localize("Asia/Tokyo"), DAYS, "with a time zone in training.*without"),
        (DAYS, DAYS.dt.tz_localize("UTC"), "without a time zone in training"),
        (DAYS, DAYS.astype("int64"), "held dates in training, but now holds numbers"),
        (Y, DAYS, "held numbers in training, but now holds dates"),
        (DAYS - DAYS[0], Y, "held durations"),
        (pd.Categorical(["01", "02"] * 6), [1, 2], "the text '01'.*the number 1"),
        (Y, ["1", "2", "n/a"], "row 2 now holds the text 'n/a'"),
    ],
)
def test_a_column_of_another_kind_is_refused_by_name(trained_on, new, message):
    with pytest.raises(ValueError, match=f"'c'.*{message}"):
        packed(trained_on, new)


def test_another_time_zone_is_the_same_moment():
    tokyo = DAYS.dt.tz_localize("Asia/Tokyo")
    for zone in ("UTC", "dateutil/Europe/Berlin"):
        np.testing.assert_array_equal(
            packed(tokyo, tokyo.dt.tz_convert(zone)), packed(tokyo, tokyo)
        )


@pytest.mark.parametrize(
    ("held", "plain"),
    [
        (DAYS.dt.to_period("D"), DAYS),
        (pd.Series([datetime.timedelta(n) for n in range(12)], dtype=object), DAYS - DAYS[0]),
        (pd.cut(pd.Series(Y), 3), pd.Series(list("aaaabbbbcccc"))),
        (pd.qcut(pd.Series(Y), 2), pd.Series(list("aaaaaabbbbbb"))),
        (
            pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["a", None] * 6).dictionary_encode())),
            pd.Series(["a", None] * 6),
        ),
    ],
)
def test_periods_bins_and_dictionaries_are_read_as_their_plain_forms(held, plain):
    np.testing.assert_array_equal(packed(held, held), packed(plain, plain))


def test_a_null_in_an_arrow_dictionary_is_missing():
    table = pa.table({"c": pa.array(["a", None, "b"]).dictionary_encode()})
    assert columns.read(table, "x")["c"].values.tolist() == ["a", "", "b"]


def test_periods_can_be_groups():
    assert read_source(Y, Y, groups=DAYS.dt.to_period("W")).groups.tolist() == [0] * 4 + [1] * 7 + [
        2
    ]


@pytest.mark.parametrize("argument", ["sample_weight", "groups"])
def test_a_series_in_another_order_is_refused(argument):
    with pytest.raises(ValueError, match=f"`x` and `{argument}`.*different orders"):
        read_source(pd.DataFrame({"a": Y}), Y, **{argument: pd.Series(Y)[::-1]})


def test_names_that_are_written_alike_are_refused():
    with pytest.raises(ValueError, match=r"two columns.*'1'"):
        read_source(pd.DataFrame({1: Y, "1": Y}), Y)


def test_a_level_seen_only_without_a_target_is_unseen():
    x = pd.DataFrame({"c": list("aaaabbbbcccc")})
    assert pose(x, np.where(x["c"] == "c", np.nan, Y)).encoder.fields[0].levels == ["a", "b"]


def test_unused_columns_are_not_read():
    x = pd.DataFrame({"a": Y})
    model = fitted(fixed(), x, Y, epochs=1)
    odd = x.assign(id=[uuid.uuid4() for _ in Y], tags=[[1]] * 12, mixed=[1, "a"] * 6)
    np.testing.assert_array_equal(model.predict(odd), model.predict(x))
    np.testing.assert_array_equal(model.outliers(odd, Y).score, model.outliers(x, Y).score)
    lists = pl.DataFrame({"a": Y, "tags": [[1]] * 12})
    np.testing.assert_array_equal(model.predict(lists), model.predict(x))


@pytest.mark.parametrize(
    "index",
    [
        pd.DatetimeIndex(DAYS).tz_localize("dateutil/Europe/Berlin"),
        pd.DatetimeIndex(DAYS).tz_localize("Europe/Berlin"),
        pd.DatetimeIndex(DAYS).tz_localize("+05:30"),
        pd.period_range("2026-01-01", periods=12, freq="W", name="week"),
        pd.Index(DAYS.dt.date, name=0),
        pd.CategoricalIndex(list("abc") * 4),
        pd.MultiIndex.from_arrays([DAYS.dt.to_period("M"), DAYS.dt.date]),
    ],
)
def test_the_index_stays_the_users_through_a_file(index):
    labels = RowLabels.of(index)
    assert labels.to_index() is index
    stored = pickle.loads(pickle.dumps(format.pack({"labels": labels})))
    restored = format.unpack(stored)["labels"].to_index()
    assert restored.names == index.names
    assert list(map(str, restored)) == list(map(str, index))
    assert list(restored) == list(index)


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=30, unique=True))
def test_far_values_keep_their_order_and_make_no_jump(new):
    trained_on = np.r_[np.linspace(0, 10, 100), 60, 100, 150, 200, -1e3]
    new = np.sort(np.minimum(new, 200))
    steps = np.diff(packed(trained_on, new)[:, 0])
    slope = np.diff(packed(trained_on, [1.0, 2.0])[:, 0]).item()
    assert np.all((steps > -1e-5) & (steps < slope * np.diff(new) + 1e-4))


def test_zero_among_amounts_is_not_a_gap():
    amounts = np.r_[np.zeros(60), np.linspace(100, 180, 40)]
    zero, gap, least = packed(amounts, [0, np.nan, 100])[:, 0]
    assert zero < least < gap
