"""`recommend.py`, run as a user runs it, and its model."""

import csv
import json
import re

import numpy as np
import pytest
import tensorflow as tf

from recommending import sasrec, scores
from recommending.splitting import Cases
from tests.released.programs import USES, run

NAMES = [f"{i:03}" for i in range(19)] + ["NA"]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_it_learns_from_events_and_recommends_from_what_it_saved(tmp_path):
    """Each user goes through the items in a circle, and the file lists the latest events first."""
    rows = [f"{u},{NAMES[(u + t) % 20]},4.0,{t}\n" for t in range(8, 0, -1) for u in range(200)]
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(rows))
    (tmp_path / "items.json").write_text(
        json.dumps({x: [i % 4] for i, x in enumerate([*NAMES, "new"])})
    )
    flags = [
        "--attributes=items.json",
        "--hidden_size=16",
        "--blocks=1",
        "--num_sampled=8",
        "--k=1",
    ]
    trained = run(
        "recommend",
        "--train=ratings.csv",
        *flags,
        "--epochs=8",
        "--learning_rate=0.02",
        "--dropout=0",
        folder=tmp_path,
    )
    assert trained.returncode == 0 and "retracing" not in trained.stderr, trained.stderr
    assert "21 items, of which 1 have only attributes" in trained.stdout
    assert re.search(r"SASRec +out( +1\.0000){3}", trained.stdout)
    # The 13 items that a history lacks are equally popular.
    assert re.search(rf"Popularity +out +{1 / 13:.4f}", trained.stdout)

    before = listing(tmp_path / "runs")
    (tmp_path / "users.txt").write_text("ann 018 NA\nbob 004 005 what 006\n")
    served = run("recommend", "--histories=users.txt", "--user_first", "--k=30", folder=tmp_path)
    found = list(csv.DictReader(served.stdout.splitlines()))
    assert [(x["user"], x["item"]) for x in found if x["rank"] == "1"] == [
        ("ann", "000"),
        ("bob", "007"),
    ]
    assert {x["item"] for x in found if x["user"] == "ann"} == {*NAMES[:18], "new"}
    assert "such as 'what'" in served.stderr and listing(tmp_path / "runs") == before

    repeated = run("recommend", "--history=018,NA", "--repeats", "--k=30", folder=tmp_path)
    assert {x["item"] for x in csv.DictReader(repeated.stdout.splitlines())} == {*NAMES, "new"}

    export = tf.saved_model.load(tmp_path / "runs/recommend/served")
    names = json.loads((tmp_path / "runs/recommend/items.json").read_text())
    assert names[export.serve([[names.index("017"), names.index("018")]])["ids"][0, 0]] == "NA"


def test_a_finished_training_outlives_a_failed_save(tmp_path):
    name, text = USES["recommend"][0]
    (tmp_path / name).write_text(text)
    (folder := tmp_path / "model").mkdir()
    (folder / ".DS_Store").touch()
    (folder / "served").touch()  # A file where a folder belongs.
    flags = [f"--train={name}", "--model_dir=model", "--epochs=2", "--blocks=0", "--hidden_size=4"]
    failed = run("recommend", *flags, folder=tmp_path)
    assert "Cannot save" in failed.stderr and not (folder / "model.keras").exists()
    best = max(re.findall(r"NDCG@10 ([\d.]+)", failed.stdout))

    assert "different --seed" in run("recommend", *flags, "--seed=1", folder=tmp_path).stderr
    (folder / "served").unlink()
    resumed = run("recommend", *flags, folder=tmp_path)
    assert "Resumed from" in resumed.stdout and "Epoch" not in resumed.stdout, resumed.stderr
    assert re.search(rf"validation +\w+ +[\d.]+ +{best}", resumed.stdout)
    names = {path.name for path in folder.iterdir()}
    assert names == {".DS_Store", ".lock", "items.json", "model.keras", "served"}


def test_the_model_reads_the_latest_items_wherever_the_padding_is():
    server = sasrec.make_body(sasrec.embedding(9, 8, "items"), 3, 1, 0.0)
    histories = np.array([[3, 4, 5, 0, 0], [0, 0, 3, 4, 5], [1, 3, 0, 4, 5], [0, 0, 0, 3, 4]])
    states = server(histories).numpy()
    np.testing.assert_allclose(states[1:3], states[[0, 0]], atol=1e-6)
    np.testing.assert_allclose(states[3, :2], states[0, :2], atol=1e-6)


def test_an_item_without_events_has_the_vector_of_its_attributes():
    attributes = np.array([[0, 0], [1, 2], [2, 0], [1, 2], [1, 2], [2, 0]])
    rows = sasrec.ItemTower.of(attributes, 3, 8)(tf.range(6))
    assert np.all(rows[3] == rows[4]) and np.all(rows[3] != rows[1]) and np.all(rows[3] != rows[5])


def test_a_case_that_the_model_cannot_know_is_a_miss():
    cases = Cases([np.array([1]), np.array([3, 2])], [3, 4], unknown=2)
    plain = scores.popularity_model(np.array([0, 9, 7, 5, 1]))
    popular = scores.ranker(plain.body, plain.head, repeats=False)
    popular.compile(metrics=scores.metrics(2), run_eagerly=True)
    assert scores.score(popular, cases) == pytest.approx([0.5, 0.5 / np.log2(3), 0.25])
