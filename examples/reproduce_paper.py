"""Reproduces the results of Okuno and Yagishita (arXiv:2308.02293), and measures their theory.

    python examples/reproduce_paper.py [--tables FOLDER] [--quick]

It prints Markdown tables and writes figures. The real-data experiment needs a folder with
auto_mpg.csv, liver_disorders.csv and real_estate.csv, each with a header and the target last.
"""

import argparse
from pathlib import Path

from paper import comparison, figures, theory
from paper.methods import Plan

PARTS = {
    "surfaces": comparison.surfaces,
    "ransac": comparison.ransac,
    "real": comparison.real_data,
    "penalties": figures.penalties,
    "variation": figures.variation,
    "validation": figures.cross_validation,
    "breakdown": theory.breakdown,
    "stationarity": theory.stationarity,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--output", type=Path, default=Path("output/paper"))
    parser.add_argument("--quick", action="store_true", help="only checks that every part runs")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    for part in given.parts:
        PARTS[part](Plan(given.quick, given.output, given.tables))
