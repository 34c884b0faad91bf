"""The code in the README, the docs and the examples runs."""

import argparse
import ast
import json
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import ROOT, sensor_frame

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return [code for kind, code in found if language in (kind, None)]


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run_and_json_requests_get_their_replies(page, request):
    if not (messages := [json.loads(text) for text in blocks(page, "json")]):
        request.getfixturevalue("brief_search")
    exec("\n".join(blocks(page, "python")), {})
    for sent, reply in zip(messages[::2], messages[1::2], strict=True):
        served = tf.saved_model.load("serving/pumps/1")
        inputs = {name: tf.constant(np.array(values)) for name, values in sent["inputs"].items()}
        outputs = served.signatures[sent.get("signature_name", "serving_default")](**inputs)
        assert set(outputs) == set(reply["outputs"])
        for name, values in reply["outputs"].items():
            found, shown = (np.array(own, float) for own in (outputs[name], values))
            np.testing.assert_allclose(found, shown, 0.1 * (name == "score"), 0.15)


def test_the_only_other_blocks_are_the_quickstart_the_tests_and_tf_serving():
    others = [
        code.split("&& ")[-1].strip()
        for page in PAGES
        for code in blocks(page, None)
        if code not in blocks(page, "python") + blocks(page, "json")
    ]
    assert others[:2] == [".venv/bin/python examples/quickstart.py", ".venv/bin/python -m pytest"]
    assert others[1] in (ROOT / ".ci" / "run").read_text()
    assert [command.split()[-1] for command in others[2:]] == ["tensorflow/serving"]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_quickstart_beats_squared_loss(capsys, tmp_path):
    run_example("quickstart.py")
    plain, ours = map(float, re.findall(r"error (\d+\.\d+)", capsys.readouterr().out))
    assert ours < plain / 20
    assert (tmp_path / "quickstart.png").exists()


def test_the_sensor_example_finds_the_wrong_readings(capsys):
    run_example("sensors.py")
    output = capsys.readouterr().out
    found, false = map(float, re.search(r"Found (\d+)% .* flagged ([\d.]+)%", output).groups())
    assert found >= 98
    assert false < 1
    reply = json.loads(output.splitlines()[-1])["outputs"]
    truth = 40 + 25 * 0.49 + 3 * np.sin(np.pi / 4) + 4
    assert (reply["prediction"][0][0], reply["flag"]) == (pytest.approx(truth, abs=0.5), [[True]])


def test_the_digits_example_finds_the_wrong_labels(capsys, tmp_path):
    run_example("wrong_labels.py")
    output = capsys.readouterr().out
    found, false = map(float, re.search(r"Found (\d+)% .* flagged ([\d.]+)%", output).groups())
    assert found >= 95
    assert false < 3
    assert (tmp_path / "wrong_labels.png").exists()


def test_the_stream_example_finds_the_bad_file(capsys):
    run_example("stream_files.py")
    shares = [int(share) for share in re.findall(r"(\d+)% flagged", capsys.readouterr().out)]
    assert shares.pop(3) > 70
    assert len(shares) == 7
    assert max(shares) < 10


def test_own_table_writes_the_wrong_rows_with_their_reasons_and_no_formula(capsys):
    frame, _, truth = sensor_frame(150)
    table = frame.drop(columns=["$x$", "Grade"]).assign(y=truth, id="@SUM(A1)", code="-007")
    table.iloc[[10, 70], 4] = 50, -9999
    table.to_csv("table.csv", sep=";", decimal=",", index=False)
    given = ("table.csv", "--target", "y", "--dates", "time", "--ignore", "id", "code")
    with pytest.raises(SystemExit):
        run_example("own_table.py", *given)
    assert "`--sep`" in capsys.readouterr().err
    run_example("own_table.py", *given, "--sep", ";", "--decimal", ",")
    assert "squared loss" not in capsys.readouterr().out
    found = pd.read_csv("table.flagged.csv", sep=";", decimal=",", dtype={"code": str})
    assert found[["row", "reason"]].to_numpy().tolist() == [[72, "low"], [12, "high"]]
    np.testing.assert_allclose(found["expected"], truth[[70, 10]], atol=0.2)
    assert set(found["column 1"]) <= {"time", "a/b", "größe", "'=1+1"}
    assert (found["contribution 1"].abs() >= found["contribution 2"].abs()).all()
    assert ("'=1+1" in found, found["id"][0], found["code"][0]) == (True, "'@SUM(A1)", "-007")


def test_own_table_reads_past_stray_spaces_and_names_a_bad_date():
    def read(text):
        Path("t.csv").write_text(text, "utf-8")
        options = {"sep": ",", "encoding": "utf-8", "decimal": ".", "thousands": None}
        columns = {"target": "y", "dates": ["day"], "ignore": [], "date_format": "ISO8601"}
        return example["read"](argparse.Namespace(table="t.csv", **options, **columns))[0]

    example = runpy.run_path(str(ROOT / "examples" / "own_table.py"))
    table = read("day , site, y,\n2026-01-02 , a\xa0b , 1.5 ,\n  \n2026-01-03,a b,2,\n").dropna()
    assert table.assign(day=table["day"].dt.day).to_dict("index") == {
        2: {"day": 2, "site": "a b", "y": 1.5},
        4: {"day": 3, "site": "a b", "y": 2},
    }
    with pytest.raises(ValueError, match=r"Row 3 of 'day' holds '1/2/2026'.*--date-format"):
        read("day,y\n2026-01-02,1\n1/2/2026,2\n")


@pytest.mark.usefixtures("brief_search")
def test_own_table_plants_mistakes_when_asked_and_spares_its_input(capsys):
    frame, _, truth = sensor_frame(150)
    frame[["a/b", "größe", "=1+1"]].assign(y=truth).to_csv("table.csv", index=False)
    run_example("own_table.py", "table.csv", "--target", "y", "--corrupt", 0.1)
    ours, plain = (float(row.split()[-1]) for row in capsys.readouterr().out.splitlines()[-2:])
    assert ours < plain / 2
    for wrong, message in ((["z"], "no column 'z'"), (["y", "--output", "table.csv"], "itself")):
        with pytest.raises(SystemExit):
            run_example("own_table.py", "table.csv", "--target", *wrong)
        assert message in capsys.readouterr().err


@pytest.mark.usefixtures("brief_search")
def test_the_paper_is_reproduced_in_quick_mode(capsys, tmp_path):
    table = np.random.default_rng(0).normal(size=(140, 3))
    np.savetxt("auto_mpg.csv", table, delimiter=",", header="a,b,y")
    run_example("reproduce_paper.py", "--quick", "--tables", tmp_path)
    output = capsys.readouterr().out
    rows = re.findall(r"\| (measured|published) \| \d", output)
    assert (rows.count("measured"), rows.count("published")) == (10, 9)
    assert "| method | auto_mpg |" in output
    assert "nan" not in output
    assert len(list(tmp_path.glob("output/paper/*.png"))) == 6


LAYERS = """
    arrays limits settings selection datasets maths data families training
    diagnostics search result course saving model plots sklearn tuner __init__
""".split()  # noqa: SIM905


def test_imports_point_down_the_architecture():
    def level(name):
        return LAYERS.index("training" if name in ("optimizer", "metrics") else name)

    for file in (ROOT / "keras_artl").rglob("*.py"):
        own = file.relative_to(ROOT / "keras_artl").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_artl"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert level(name) <= level(own), f"{file} imports {name}"


def test_the_architecture_page_names_every_module():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    modules = {file.stem for file in (ROOT / "keras_artl").rglob("*.py")} - {"__init__"}
    assert {name for name in modules if f"`{name}`" not in page} == set()
