"""Finds the rows of a CSV table whose target is likely wrong, and writes them out with the reasons.

python examples/own_table.py TABLE.csv --target COLUMN
"""

import argparse
import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

import keras_artl as artl

MAIN_COLUMNS = 3
FORMULA = re.compile(r"[\t\r\n]|\s*[=+@＝＋－＠-]")
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def read(given: argparse.Namespace) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the table to fit, and its cells as they were written."""
    options = {"sep": given.sep, "index_col": False, "skip_blank_lines": False}
    as_written = {"encoding": given.encoding, "dtype": str, "na_filter": False, **options}
    names = list(pd.read_csv(given.table, nrows=0, **as_written).columns.str.strip())
    if absent := [n for n in (given.target, *given.dates, *given.ignore) if n not in names]:
        raise ValueError(
            f"There is no column {absent[0]!r} among {names}. The first line must be the "
            "header; if commas do not separate the columns, pass `--sep`."
        )
    cells = pd.read_csv(given.table, **as_written)
    bare = cells.apply(lambda column: column.str.split().str.join(" ")).set_axis(names, axis=1)
    text = io.StringIO(bare.to_csv(sep=given.sep, index=False, quoting=csv.QUOTE_ALL))
    numbers = {"decimal": given.decimal, "thousands": given.thousands, "low_memory": False}
    table = pd.read_csv(text, dtype=dict.fromkeys(given.dates, str), **numbers, **options)
    # Rows are numbered as a spreadsheet does, with the header as the first.
    table.index = cells.index = cells.index + 2
    for name in given.dates:
        table[name] = dates(table[name], given.date_format)
    empty = [name for name in table if name != given.target and table[name].isna().all()]
    return table.drop(columns=[*given.ignore, *empty]), cells


def dates(column: pd.Series, form: str) -> pd.Series:
    parsed = pd.to_datetime(column, format=form, utc=True, errors="coerce")
    if len(odd := column[parsed.isna()].dropna()):
        raise ValueError(
            f"Row {odd.index[0]} of {column.name!r} holds {odd.iloc[0]!r}, which is no date in the "
            f"format {form}. Mend it, or pass `--date-format`, such as %d.%m.%Y."
        )
    return parsed


def findings(model: artl.ARTLModel, x: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """Returns the flagged rows, worst first, with what the model expected and why."""
    report = model.outliers().to_frame().query("outlier").sort_values("score", ascending=False)
    found = report[["expected", "reason", "probability", "score"]].copy()
    contributions = model.explain(x.loc[report.index]).to_frame()
    order = np.argsort(-contributions.abs().to_numpy(), axis=1)[:, :MAIN_COLUMNS]
    for rank, columns in enumerate(order.T, 1):
        found[f"column {rank}"] = contributions.columns[columns]
        found[f"contribution {rank}"] = contributions.to_numpy()[np.arange(len(found)), columns]
    found.insert(0, "row", report.index)
    return pd.concat([cells.loc[report.index], found], axis=1)


def as_text(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    runs = isinstance(cell, str) and FORMULA.match(cell) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def compare(x: pd.DataFrame, y: pd.Series, share: float, seed: int) -> None:
    """Plants mistakes in 70% of the rows, and tests on the rest."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(y.notna()))
    train, test = (np.sort(rows) for rows in np.split(order, [len(order) * 7 // 10]))
    dirty, _ = artl.datasets.corrupt(y.iloc[train], share, seed=seed)
    print(f"\nTest MSE over the variance, with {share:.0%} of the training targets raised:")
    for name, settings in (("keras_artl", {}), ("squared loss", {"keep": 1, "strength": 0})):
        model = artl.ARTLModel(seed=seed, **settings)
        model.fit(x.iloc[train], dirty, verbose=0)
        errors = model.predict(x.iloc[test])[:, 0] - y.iloc[test]
        print(f"  {name:<14}{np.mean(errors**2) / y.var():.3f}")


def run(given: argparse.Namespace) -> None:
    output = given.output or Path(f"{given.table.stem}.flagged.csv")
    if output.exists() and output.samefile(given.table):
        raise ValueError("`--output` is the table itself. Choose another file.")
    table, cells = read(given)
    x, y = table.drop(columns=given.target), table[given.target]
    model = artl.ARTLModel(seed=given.seed)
    try:
        model.fit(x, y, verbose=0)
    except ValueError as error:
        hint = "Here row 0 is the first below the header. See `--help` for ways to read a column."
        raise ValueError(f"{error} {hint}") from error
    print(model.selection, model.outliers(), model.explain(x[:: 1 + len(x) // 1000]), sep="\n\n")
    found = findings(model, x, cells)
    found.map(as_text).rename(columns=as_text).to_csv(
        output,
        sep=given.sep,
        decimal=given.decimal,
        index=False,
        float_format="%.8g",
        encoding="utf-8-sig",
        quoting=csv.QUOTE_ALL,
    )
    print(f"\nWrote {len(found):,} flagged row(s) to {output}.")
    if given.corrupt:
        compare(x, y, given.corrupt, given.seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--target", required=True, help="the column to check")
    parser.add_argument("--output", type=Path, help="by default TABLE.flagged.csv, in this folder")
    parser.add_argument("--ignore", nargs="*", default=[], help="columns not to learn from")
    parser.add_argument("--dates", nargs="*", default=[], help="columns of dates")
    parser.add_argument("--date-format", default="ISO8601", help="such as %%d.%%m.%%Y")
    parser.add_argument("--sep", default=",", help="what separates the columns")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--thousands", help="what separates groups of digits")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument(
        "--corrupt", type=float, help="also compare with squared loss, with this share raised"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        run(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{arguments.table}: {error}\n")
