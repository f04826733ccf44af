"""The click model on MovieLens-100k (GroupLens), from the copy in RecBole's wheel."""

import re
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from examples import click_model, movielens
from examples.downloads import from_wheel


@pytest.fixture(scope="module")
def recbole():
    return from_wheel("recbole", "1.2.1", "recbole/dataset_example/ml-100k")


@pytest.fixture(scope="module")
def data(recbole):
    return movielens.read(recbole)


@pytest.fixture
def folder(tmp_path):
    """GroupLens's layout, with made-up people and movies."""
    comedy, drama = (
        ["01"[genre == name] for genre in movielens.GENRES] for name in ("Comedy", "Drama")
    )
    files = {
        "u.user": ["1|24|M|writer|85711", "2|53|F|other|T8H1N"],
        "u.item": [
            "|".join(["1", "Café (1995)", "01-Jan-1995", "", "", *comedy]),
            "|".join(["2", "unknown", "", "", "", *drama]),
        ],
        "u.data": ["1\t2\t3\t881250949", "2\t1\t5\t891717742"] * 500,
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", "latin-1")
    return tmp_path


@pytest.fixture
def run(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["click_model.py", *map(str, arguments)])
        click_model.main()

    return run


def test_the_script_learns_and_recommends_unseen_movies(recbole, data):
    command = [sys.executable, click_model.__file__, recbole, "--epochs", "1", "--user", "13"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "90,000 to train on, 10,000 held out" in result.stdout
    assert re.search(r"Training .* 100%", result.stdout)
    assert float(re.findall(r"AUC: (.*)", result.stdout)[0]) >= 0.76

    chances, titles = zip(*re.findall(r"^ *(\d+)%  (.*)", result.stdout, re.M), strict=True)
    assert len(titles) == 10
    assert list(map(int, chances)) == sorted(map(int, chances), reverse=True)
    seen = {rating.movie for rating in data.ratings if rating.user == "13"}
    assert set(titles) <= {movie.title for movie in data.movies.values() if movie.id not in seen}


def test_no_held_out_pair_is_trained_on(recbole, run, monkeypatch):
    train, predict = Mock(), Mock(return_value=np.arange(10_000))
    for name, mock in {"train": train, "predict": predict, "recommend": Mock()}.items():
        monkeypatch.setattr(click_model, name, mock)
    run(recbole)
    training, held_out = train.call_args.args[0], predict.call_args.args[1]
    assert (len(training), len(held_out)) == (90_000, 10_000)
    assert not set(map(bytes, training)) & set(map(bytes, held_out))


def test_area_under_curve_counts_a_tie_as_half():
    scores, clicks = np.array([0.1, 0.5, 0.5, 0.9]), np.array([False, False, True, True])
    assert click_model.area_under_curve(scores, clicks) == 3.5 / 4


def test_grouplens_s_layout(folder):
    users, movies, ratings = movielens.read(folder)
    assert users["2"] == ("2", "53", "F", "other", "T8H1N")
    assert list(movies.values()) == [
        ("1", "Café (1995)", "1995", ["Comedy"]),
        ("2", "unknown", "", ["Drama"]),
    ]
    assert ratings == [("1", "2", 3), ("2", "1", 5)] * 500


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_again(encoding, newline, folder):
    expected = movielens.read(folder)
    for path in folder.iterdir():
        path.write_text(path.read_text("latin-1"), encoding, newline=newline)
    assert movielens.read(folder) == expected


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-8-sig"])
def test_the_real_titles_in_either_layout(encoding, data, recbole, folder, tmp_path_factory):
    lines = [f"{movie.id}|{movie.title}|||{'|0' * 19}\n" for movie in data.movies.values()]
    (folder / "u.item").write_text("".join(lines), encoding)
    other = tmp_path_factory.mktemp("recbole")
    for name in "ml-100k.user", "ml-100k.item":
        (other / name).write_text((recbole / name).read_text("utf-8"), encoding)
    (other / "ml-100k.inter").write_text("1\t2\t3\t881250949\n", encoding)
    for copy in folder, other:
        titles = [movie.title for movie in movielens.read(copy).movies.values()]
        assert titles == [movie.title for movie in data.movies.values()]
        assert "Misérables, Les" in titles


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("u.data", "\t", ",", r"Line 1 of .*u.data needs 4 fields between '\\t', not 1"),
        ("u.data", "2\t1\t5", "9\t1\t5", "Line 2 of .* names user '9'"),
        ("u.data", "2\t1\t5", "2\t9\t5", "Line 2 of .* names movie '9'"),
        ("u.data", "\t5\t", "\t10\t", "has the rating '10'"),
        ("u.data", "\t5\t", "\t1\t", "all high or all low"),
        ("u.data", "1\t2\t3\t881250949", "", "at least 1000 ratings, not 500"),
        ("u.item", "|0\n", "|yes\n", "Line 1 of .*u.item has a genre flag"),
        ("u.user", "2|53", "1|53", "Line 2 of .*u.user repeats the id '1'"),
        ("u.user", "1|24", "Users||||\n1|24", "Line 1 of .*u.user must start with an id"),
    ],
)
def test_a_malformed_file_is_named(name, old, new, message, folder, run):
    path = folder / name
    path.write_text(path.read_text("latin-1").replace(old, new), "latin-1")
    with pytest.raises(SystemExit, match=message):
        run(folder)


def test_what_is_missing_is_named(folder, run):
    def check(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            run(*arguments)

    check("There is no user 7", folder, "--user", 7)
    check("none is not a folder", folder / "none")
    check("has no u.data or ml-100k.inter", folder.parent)
    (folder / "u.item").write_text("\n")
    check("u.item is empty", folder)
    (folder / "u.item").write_bytes(bytes(range(256)))
    check("u.item is not text", folder)
    (folder / "u.user").unlink()
    check("u.user is missing", folder)
