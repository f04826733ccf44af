"""What the NNX and Linen `RNN` share: Flax's calling conventions on top of `jaxops.recurrent`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.typing import ArrayLike

from jaxops._cell.trace import Trace, trace
from jaxops._checks import check, dtypes
from jaxops._dispatch import sharding
from jaxops._dispatch.choice import Implementation
from jaxops._dispatch.guard import PyTree
from jaxops._flax import one_row
from jaxops._flax.one_row import UnsafeCellError
from jaxops._ops.recurrent.recurrent import recurrent

# From a batch's carry and inputs, to the cell's results and what `replaced` gives.
Cell = Callable[[PyTree, Array], tuple[tuple[PyTree, PyTree], list[tuple[Any, Any]]]]


class Call(NamedTuple):
    """The arguments of a call, with the module's settings where it gave None."""

    inputs: Array
    feature_axes: int
    seq_lengths: Any
    mask: ArrayLike | None
    resets: ArrayLike | None
    reset_carry: PyTree
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool
    checkpoint_every: int | None
    implementation: Implementation | None

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The batch axes and time."""
        if self.inputs.ndim <= self.feature_axes:
            raise ValueError(
                f"inputs needs a time and a feature axis, or as many as the cell has "
                f"({self.feature_axes}), got shape {self.inputs.shape}"
            )
        return self.inputs.shape[: self.inputs.ndim - self.feature_axes]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.leading_shape[1:] if self.time_major else self.leading_shape[:-1]

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.inputs.shape[len(self.leading_shape) :]

    def first_carry(self, given: PyTree, default: Callable[[tuple[int, ...]], PyTree]) -> PyTree:
        if given is not None:
            return given
        if self.reset_carry is None:
            return default(self.step_shape)
        return jax.tree.map(
            lambda leaf: lax.broadcast(jnp.asarray(leaf), self.batch_shape), self.reset_carry
        )


def resolve(rnn: Any, inputs: Array, flags: tuple[Any, ...], **settings: Any) -> Call:
    """`flags` are the fields of `Call` that only a call has, and `settings` the rest."""
    settings = {k: getattr(rnn, k) if value is None else value for k, value in settings.items()}
    return Call(inputs, rnn.cell.num_feature_axes, *flags, **settings)


def run(cell: Cell, carry: PyTree, call: Call) -> Any:
    """What Flax's `RNN` returns, in the same order and types, or else `UnsafeCellError`."""
    batch_shape, leading = call.batch_shape, call.leading_shape
    with on_trial():
        flat, constants, carry, y_types = _trace(cell, carry, call)
    step = functools.partial(one_row.step, constants, cell=flat, batch_shape=batch_shape)
    wide, rank = jax.tree.map(dtypes.widen, carry), len(batch_shape)
    x_type = sharding.row_type(call.inputs, rank + 1)
    types = [*(sharding.row_type(leaf, rank) for leaf in jax.tree.leaves(wide)), x_type]
    with on_trial():  # Before any argument is refused, since Flax's loop checks fewer.
        one_row.step.trace(constants, types, **step.keywords)

    def one_sequence(carry: PyTree, x: Array) -> tuple[PyTree, PyTree]:
        results = step([*jax.tree.leaves(carry), x.reshape(x_type.shape)])
        like = carry, y_types
        return _typed_like(jax.tree.structure(like).unflatten(results), like)

    steps = leading[0 if call.time_major else -1]
    lengths = _broadcast_lengths(call.seq_lengths, batch_shape, steps)
    meaning = "inputs without the cell's feature axes"
    last, outputs = recurrent(
        one_sequence,
        wide,
        call.inputs.reshape(*leading, math.prod(x_type.shape)),
        seq_lengths=lengths,
        mask=check.flags("mask", call.mask, leading, meaning),
        resets=check.flags("resets", call.resets, leading, meaning),
        reset_carry=_as_tuple_like(call.reset_carry, carry),
        reverse=bool(call.reverse),
        time_major=bool(call.time_major),
        checkpoint_every=call.checkpoint_every,
        implementation=call.implementation,
    )
    if call.reverse and not call.keep_order:
        if lengths is not None:  # Clamped, exactly as the loop has read them.
            lengths = check.steps_within("seq_lengths", lengths, steps).sum(axis=0)
        outputs = jax.tree.map(lambda y: flip_sequences(y, lengths, rank, call.time_major), outputs)
    return (_typed_like(last, carry), outputs) if call.return_carry else outputs


def in_flax(loop: Callable[..., Any], cell: Any, carry: PyTree, call: Call, why: Exception) -> Any:
    """Run Flax's own `loop`, or raise if it would have to ignore an option."""
    added = "mask", "resets", "reset_carry", "checkpoint_every"
    given = [name for name in added if getattr(call, name) is not None]
    if call.implementation not in (None, "xla"):
        given.append(f"implementation={call.implementation!r}")
    if given:
        hint = "" if call.reset_carry is None else ". Check that reset_carry has no batch axes"
        raise ValueError(
            f"{given[0]} needs jaxops's loop, but only Flax's own can run this "
            f"{type(cell).__name__}, which {why}{hint}"
        ) from why.__cause__
    options = "seq_lengths", "return_carry", "time_major", "reverse", "keep_order"
    try:
        return loop(call.inputs, initial_carry=carry, **{k: getattr(call, k) for k in options})
    except Exception as error:
        shapes = jax.tree.map(jnp.shape, carry)
        error.add_note(
            f"Check that inputs, of shape {call.inputs.shape}, and initial_carry, of shape "
            f"{shapes}, suit this {type(cell).__name__}."
        )
        raise


def replaced(before: list[tuple[Any, Any]], after: PyTree) -> list[tuple[Any, Any]]:
    """The old and new values of variables, given the paths and leaves from before a step.

    A transform such as `remat` hands back new tracers, so only the trace shows which have changed.
    """
    old, new = dict(before), dict(jax.tree.leaves_with_path(after))
    if old.keys() != new.keys():
        raise UnsafeCellError("changes a variable")
    return [(old[path], new[path]) for path in old if old[path] is not new[path]]


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Fall back to Flax's loop on any failure. A caller's mistake then fails there too."""
    try:
        yield
    except UnsafeCellError:
        raise
    except Exception as error:
        raise UnsafeCellError(f"raised {type(error).__name__}: {error}") from error


def _trace(cell: Cell, carry: PyTree, call: Call) -> tuple[Trace, list[Any], PyTree, PyTree]:
    """The cell's trace and constants, the carry as the cell returns it, and the output's types."""
    for _ in range(3):  # A type may spread from one leaf to the next.
        carry, x = jax.tree.map(jnp.asarray, carry), sharding.row_type(call.inputs, 0)
        types = jax.tree.map(lambda leaf: sharding.row_type(leaf, 0), carry)
        x = sharding.replicated_type(x, call.step_shape, x.dtype).update(weak_type=x.weak_type)
        flat, constants, ((new, output), _) = trace(cell, types, x)
        count = len(jax.tree.leaves((new, output)))
        results, variables = flat.results[:count], flat.results[count:]
        if any(_is_random(equation.operation.source) for equation in flat.equations):
            raise UnsafeCellError("draws random numbers")
        if variables[::2] != variables[1::2]:
            raise UnsafeCellError("changes a variable")
        old = _as_tuple_like(carry, new)
        _check(flat, old, new, call.batch_shape)
        carry = _typed_like(old, new)
        if jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, old, new)):
            return dataclasses.replace(flat, results=results), constants, carry, output
    raise UnsafeCellError("changes the type of its carry")


def _check(flat: Trace, carry: PyTree, new: PyTree, batch_shape: tuple[int, ...]) -> None:
    if flat.hides_rule:
        raise UnsafeCellError("has a custom derivative that fails or closes over a traced value")
    if jax.tree.structure(carry) != jax.tree.structure(new):
        raise UnsafeCellError("changes the structure of its carry")
    pairs = zip(jax.tree.leaves_with_path(carry), jax.tree.leaves(new), strict=True)
    for (path, old), leaf in pairs:
        name = f"carry{jax.tree_util.keystr(path)}"
        if old.shape[: len(batch_shape)] != batch_shape:
            raise UnsafeCellError(f"has a {name} that does not start with the axes {batch_shape}")
        if old.shape != leaf.shape or not (old.dtype == leaf.dtype or _fits(old, leaf)):
            raise UnsafeCellError(f"changes the shape or type of {name}")


def _fits(old: Any, new: Any) -> bool:
    """Whether a carry may start in another type than the cell's, as zeros of `param_dtype` do."""
    return jnp.issubdtype(new.dtype, jnp.complexfloating if jnp.iscomplexobj(old) else jnp.inexact)


def _is_random(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(("random_", "rng_", "threefry")) or any(
        _is_random(other) for jaxpr in jaxprs_in_params(eqn.params) for other in jaxpr.eqns
    )


def _as_tuple_like(carry: PyTree, like: PyTree) -> PyTree:
    """A list or an `LSTMCarry` may stand for a cell's plain tuple."""
    return tuple(carry) if type(like) is tuple and isinstance(carry, tuple | list) else carry


def _typed_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, other: leaf.astype(other.dtype), tree, like)


def _broadcast_lengths(value: Any, batch_shape: tuple[int, ...], steps: int) -> Array | None:
    """As in Flax, one length may stand for all the rows along an axis."""
    if value is None:
        return None
    shape = check.array("seq_lengths", value).shape
    pairs = zip(reversed(shape), reversed(batch_shape), strict=False)
    if len(shape) > len(batch_shape) or any(size not in (1, rows) for size, rows in pairs):
        shape = batch_shape
    meaning = "the batch axes of inputs, or a shape that broadcasts to them"
    lengths: Any = check.lengths("seq_lengths", value, shape, meaning, steps=steps)
    return lengths if shape == batch_shape else jnp.broadcast_to(lengths, batch_shape)
