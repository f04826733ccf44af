"""Trains a click model on MovieLens-100k, scores it on held-out ratings and recommends movies.

A rating of 4 or 5 counts as a click. All the slots share one hashed table of a million rows, of
which a step touches only those in its batch.
"""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.progress import track
from scipy.stats import mannwhitneyu

import jaxops
from jaxops.nnx import BatchFC, Embed, row_sparse

if __package__:
    from examples import movielens
else:
    import movielens

TABLE_ROWS = 1_000_000
WIDTH = 16
HIDDEN = 64
SINGLE_SLOTS = 7  # The user, their age, gender, job and zip code, the movie and its year.
EPOCHS = 4
BATCH = 256
MIN_RATINGS = 1000

Ids = jax.Array | np.ndarray  # [N, slots]: the single slots, then the genres, padded with -1.


class ClickModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        slots, small = SINGLE_SLOTS + 1, nnx.initializers.normal(0.01)
        self.table = Embed(TABLE_ROWS, WIDTH, embedding_init=small, rngs=rngs)
        self.per_slot = BatchFC(slots, WIDTH, WIDTH, activation="relu", slot_axis=1, rngs=rngs)
        self.hidden = nnx.Linear(slots * WIDTH, HIDDEN, rngs=rngs)
        self.out = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, ids: Ids) -> jax.Array:
        """The logit of a click."""
        genres = self.table.bag(ids[:, SINGLE_SLOTS:], combiner="mean")
        slots = jnp.concatenate([self.table(ids[:, :SINGLE_SLOTS]), genres[:, None]], axis=1)
        features = self.per_slot(slots).reshape(len(ids), -1)
        return self.out(nnx.relu(self.hidden(features)))[:, 0]


@nnx.jit(donate_argnames=("model", "optimizer"))  # So that the table's rows change in place.
def train_step(model: ClickModel, optimizer: nnx.Optimizer, ids: Ids, clicks: np.ndarray) -> None:
    def loss(model: ClickModel) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model(ids), clicks).mean()

    optimizer.update(model, row_sparse(nnx.grad(loss))(model))


@nnx.jit
def predict(model: ClickModel, ids: Ids) -> jax.Array:
    return nnx.sigmoid(model(ids))


def train(ids: np.ndarray, clicks: np.ndarray, epochs: int, seed: int) -> ClickModel:
    model, random = ClickModel(nnx.Rngs(seed)), np.random.default_rng(seed)
    adagrad = optax.adagrad(0.1, initial_accumulator_value=1e-4)
    tx = jaxops.table_optimizer(adagrad, rest=optax.adam(1e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    order = np.concatenate([random.permutation(len(ids)) for _ in range(epochs)])
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    for batch in track(batches, "Training"):
        train_step(model, optimizer, ids[batch], clicks[batch])
    return model


def slot_ids(data: movielens.MovieLens, pairs: list[tuple[str, str]]) -> np.ndarray:
    """The table's rows for each user and movie. A slot's name keeps user 5 apart from movie 5."""

    def hashed(**slots: str) -> list[int]:
        return jaxops.hash_ids([f"{k}={v}" for k, v in slots.items()], TABLE_ROWS).tolist()

    most_genres = max(len(movie.genres) for movie in data.movies.values())
    users = {user.id: hashed(**user._asdict()) for user in data.users.values()}
    movies = {}
    for movie in data.movies.values():
        genres = jaxops.hash_ids(movie.genres, TABLE_ROWS).tolist()
        padding = [-1] * (most_genres - len(genres))
        movies[movie.id] = hashed(movie=movie.id, year=movie.year) + genres + padding
    return np.array([users[user] + movies[movie] for user, movie in pairs], np.int32)


def area_under_curve(scores: np.ndarray, clicks: np.ndarray) -> float:
    """The share of (click, no click) pairs in which the click has the higher score."""
    wins, _ = mannwhitneyu(scores[clicks].astype(float), scores[~clicks].astype(float))
    return float(wins / (clicks.sum() * (~clicks).sum()))


def recommend(model: ClickModel, data: movielens.MovieLens, user: str, count: int) -> None:
    seen = {rating.movie for rating in data.ratings if rating.user == user}
    unseen = [movie for movie in data.movies if movie not in seen]
    print(f"\nMovies that user {user} has not rated, by the chance of a click:")
    if unseen:
        chances = predict(model, slot_ids(data, [(user, movie) for movie in unseen]))
        for chance, index in zip(*jaxops.top_k(chances, min(count, len(unseen))), strict=True):
            line = f"{chance:5.0%}  {data.movies[unseen[index]].title}"
            print(line.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="with u.data, u.user and u.item")
    add("--user", metavar="ID", default="1", help="whom to recommend to (default: %(default)s)")
    add("--top", metavar="K", type=int, default=10, help="how many movies (default: %(default)s)")
    add("--epochs", metavar="N", type=int, default=EPOCHS, help="to train (default: %(default)s)")
    add("--seed", metavar="N", type=int, default=0, help="of the split and the training")
    arguments = parser.parse_args()
    if min(arguments.top, arguments.epochs) < 1 or arguments.seed < 0:
        parser.error("--top and --epochs must be at least 1, and --seed at least 0")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        data = movielens.read(arguments.folder)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if len(data.ratings) < MIN_RATINGS:
        sys.exit(f"Training needs at least {MIN_RATINGS} ratings, not {len(data.ratings)}.")
    if arguments.user not in data.users:
        sys.exit(f"There is no user {arguments.user} in {arguments.folder}.")

    ids = slot_ids(data, [(rating.user, rating.movie) for rating in data.ratings])
    clicks = np.array([rating.stars >= 4 for rating in data.ratings])
    order = np.random.default_rng(arguments.seed).permutation(len(ids))
    held_out, training = np.split(order, [len(order) // 10])
    if len(set(clicks[held_out])) < 2:
        sys.exit("The held-out ratings are all high or all low, so they cannot score a model.")
    print(f"Ratings: {len(training):,} to train on, {len(held_out):,} held out")

    model = train(ids[training], clicks[training], arguments.epochs, arguments.seed)
    scores = np.asarray(predict(model, ids[held_out]))
    print(f"Held-out AUC: {area_under_curve(scores, clicks[held_out]):.3f}")
    recommend(model, data, arguments.user, arguments.top)


if __name__ == "__main__":
    main()
