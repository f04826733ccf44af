"""Reads MovieLens-100k, in the layout of GroupLens's own ml-100k.zip or of RecBole's copy.

The data is GroupLens's (F. M. Harper and J. A. Konstan, 2015), for research use only.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import chardet

# In the order of the flags in u.item.
GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime"),
    *("Documentary", "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance"),
    *("Sci-Fi", "Thriller", "War", "Western"),
)

# GroupLens's files are in Latin-1, which cp1252 contains. An editor may have saved them again.
ENCODINGS = ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]

Line = tuple[str, list[str]]  # Its place, for errors, and its fields.


class User(NamedTuple):
    id: str
    age: str
    gender: str
    occupation: str
    zip_code: str


class Movie(NamedTuple):
    id: str
    title: str
    year: str
    genres: list[str]


class Rating(NamedTuple):
    user: str
    movie: str
    stars: float


class MovieLens(NamedTuple):
    users: dict[str, User]
    movies: dict[str, Movie]
    ratings: list[Rating]


def read(folder: Path) -> MovieLens:
    """Raises `OSError` or `ValueError`, naming the file and the line at fault."""
    if any(folder.glob("u.*")):
        user_rows = _by_id(_rows(folder / "u.user", "|", 5))
        movie_rows = _by_id(_rows(folder / "u.item", "|", 24))
        movies = {id: _movie(*line) for id, line in movie_rows.items()}
        rating_rows = _rows(folder / "u.data", "\t", 4)
    elif any(folder.glob("ml-100k.[iu]*")):
        user_rows = _by_id(_rows(folder / "ml-100k.user", "\t", 5))
        movie_rows = _by_id(_rows(folder / "ml-100k.item", "\t", 4))
        movies = {
            id: Movie(id, title, year, genres.split())
            for _, (id, title, year, genres) in movie_rows.values()
        }
        rating_rows = _rows(folder / "ml-100k.inter", "\t", 4)
    else:
        problem = "has no u.data or ml-100k.inter" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(f"{folder} {problem}. Name the folder that ml-100k.zip unpacks to.")

    data = MovieLens({id: User(*row) for id, (_, row) in user_rows.items()}, movies, [])
    for place, (user, movie, stars, _) in rating_rows:
        if user not in data.users:
            raise ValueError(f"{place} names user {user!r}, who is not in the file of users.")
        if movie not in data.movies:
            raise ValueError(f"{place} names movie {movie!r}, which is not in the file of movies.")
        if stars.removesuffix(".0") not in ("1", "2", "3", "4", "5"):
            raise ValueError(f"{place} has the rating {stars!r}, not one from 1 to 5.")
        data.ratings.append(Rating(user, movie, float(stars)))
    return data


def _movie(place: str, row: list[str]) -> Movie:
    movie, title, release_date, _, _, *flags = row
    if not set(flags) <= {"0", "1"}:
        raise ValueError(f"{place} has a genre flag that is not 0 or 1.")
    genres = [genre for genre, flag in zip(GENRES, flags, strict=True) if flag == "1"]
    return Movie(movie, title, release_date[-4:], genres)


def _by_id(lines: Iterator[Line]) -> dict[str, Line]:
    found: dict[str, Line] = {}
    for place, row in lines:
        if row[0] in found:
            raise ValueError(f"{place} repeats the id {row[0]!r}.")
        found[row[0]] = place, row
    return found


def _rows(path: Path, separator: str, count: int) -> Iterator[Line]:
    """The file's lines, without blank ones and RecBole's header."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing.")
    data = path.read_bytes()
    found = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=len(data) + 1)
    if found["encoding"] is None:
        raise ValueError(f"{path} is not text.")
    text = io.TextIOWrapper(io.BytesIO(data), found["encoding"], errors="replace").read()
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or (number == 1 and ":token" in line.lower()):
            continue
        place, row = f"Line {number} of {path}", [field.strip() for field in line.split(separator)]
        if len(row) != count:
            raise ValueError(f"{place} needs {count} fields between {separator!r}, not {len(row)}.")
        if not row[0].isdecimal():
            raise ValueError(f"{place} must start with an id, a whole number, not {row[0]!r}.")
        yield place, row
