"""A faster `RNN` for Linen, around Flax's own cells."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import lift
from flax.linen.transforms import lift_transform
from jax import Array
from jax.typing import ArrayLike

from jaxops._dispatch.choice import Implementation
from jaxops._flax import rnn
from jaxops._flax.one_row import UnsafeCellError
from jaxops._flax.signatures import ReturnCarry, RNNCallOptions


class _CallOptions(RNNCallOptions, total=False):
    init_key: Array | None


class RNN(nn.RNN, Generic[ReturnCarry]):
    """`flax.linen.RNN`, with the cell run by `jaxops.recurrent`.

    Arguments, variables and results are Flax's, so checkpoints load as they are. The main
    difference is padding: padded outputs are zero, and a row of length 0 returns its initial carry.
    A cell that mixes rows, draws random numbers or changes a variable runs in Flax's own loop,
    where the options that Flax lacks raise `ValueError`. Only that loop reads `unroll`.

    The constructor takes the `cell`, Flax's other arguments, such as `time_major`, `return_carry`
    and `reverse`, and the two attributes below.

    >>> rnn = RNN(nn.GRUCell(8))
    >>> x = jnp.ones((2, 5, 3))
    >>> variables = rnn.init(jax.random.key(0), x)
    >>> rnn.apply(variables, x, seq_lengths=jnp.array([5, 2])).shape
    (2, 5, 8)

    Attributes:
        implementation: As in `jaxops.lstm_cell`. A call may override it.
        checkpoint_every: As in `jaxops.lstm`. A call may override it.
    """

    # Flax's own attribute, declared again so that a checker can infer a call's result from it.
    return_carry: ReturnCarry = False  # pyright: ignore[reportAssignmentType, reportIncompatibleVariableOverride]
    implementation: Implementation | None = None
    checkpoint_every: int | None = None

    @overload
    def __call__(
        self, inputs: Array, *, return_carry: Literal[True], **options: Unpack[_CallOptions]
    ) -> tuple[Any, Array]: ...
    @overload
    def __call__(
        self, inputs: Array, *, return_carry: Literal[False], **options: Unpack[_CallOptions]
    ) -> Array: ...
    @overload
    def __call__(
        self: "RNN[Literal[True]]",
        inputs: Array,
        *,
        return_carry: None = None,
        **options: Unpack[_CallOptions],
    ) -> tuple[Any, Array]: ...
    @overload
    def __call__(
        self: "RNN[Literal[False]]",
        inputs: Array,
        *,
        return_carry: None = None,
        **options: Unpack[_CallOptions],
    ) -> Array: ...
    @overload
    def __call__(
        self, inputs: Array, *, return_carry: bool | None = None, **options: Unpack[_CallOptions]
    ) -> Any: ...
    def __call__(
        self,
        inputs: Array,
        *,
        initial_carry: Any = None,
        init_key: Array | None = None,
        seq_lengths: ArrayLike | Sequence[int] | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_carry: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        checkpoint_every: int | None = None,
        implementation: Implementation | None = None,
    ) -> Any:
        """Runs the cell over `inputs`, as `flax.linen.RNN` does.

        An option that the constructor has too takes the module's value when it is None.

        Args:
            inputs: `[*batch, T, *features]`, or `[T, *batch, *features]` if `time_major`.
            initial_carry: The carry before the first step. None is `reset_carry`, or without that
                the cell's own initial carry.
            init_key: The key for the cell's own initial carry.
            seq_lengths: Integers that broadcast to the batch axes. The steps from each length on
                are padding.
            mask: Booleans, shaped like `inputs` without the cell's feature axes. False is padding.
            resets: Booleans of that shape too. True marks the first step of a segment, in input
                order.
            reset_carry: A carry with no batch axes, from which each segment starts. It has a
                gradient. None is zeros, whatever the cell's `carry_init`.
            return_carry: Whether to return the last carry too.
            time_major: Whether time is the first axis.
            reverse: Run from each row's last real step to its first.
            keep_order: With `reverse`, give the outputs in input order.
            checkpoint_every: As in `jaxops.lstm`.
            implementation: As in `jaxops.lstm_cell`.

        Returns:
            The outputs, or `(carry, outputs)` with `return_carry`.
        """
        call = rnn.resolve(
            self,
            inputs,
            (seq_lengths, mask, resets, reset_carry),
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            checkpoint_every=checkpoint_every,
            implementation=implementation,
        )

        def default_carry(shape: tuple[int, ...]) -> Any:
            key = jax.random.key(0) if init_key is None else init_key
            return self.cell.initialize_carry(key, shape)

        def step(cell: nn.RNNCellBase, carry: Any, x: Array) -> Any:
            return cell(carry, x)

        carry = call.first_carry(initial_carry, default_carry)
        try:
            return lift_transform(_lifted_loop, step, self, call)(self.cell, carry)
        except UnsafeCellError as error:
            why = error
        return rnn.in_flax(super().__call__, self.cell, carry, call, why)


def _lifted_loop(step: Callable[..., Any], module: RNN, call: rnn.Call) -> Callable[..., Any]:
    """A lifted transform that shows the cell the variables and streams that `nn.scan` would.

    If it raises, it leaves no mark on them, so Flax's loop can still draw its own keys.
    """

    def loop(scope_fn: Any, repack: Any, variables: Any, rngs: Any, carry: Any) -> Any:
        if jax.tree.leaves(variables[2:]):
            raise UnsafeCellError("has variables for each step")
        real = [scope.rng_counters for scope in scope_fn(variables, rngs)]

        def attempt(variables: Any, counters: Any, carry: Any, x: Array) -> tuple[Any, Any, Any]:
            """The cell's results, its variables afterwards, and the keys that it has counted."""
            scopes, counters = scope_fn(variables, rngs), [_merge({}, c) for c in counters]
            for scope, own in zip(scopes, counters, strict=True):
                scope.rng_counters = own
            results = step(scopes, carry, x)
            # Only the mutable collections come back.
            groups = zip(variables, repack(scopes), strict=True)
            merged = [[{**a, **b} for a, b in zip(*pair, strict=True)] for pair in groups]
            return results, merged, counters

        made, counters = variables, real
        if module.is_mutable_collection("params"):  # Only a call makes a cell create them.
            x = jnp.zeros(call.step_shape, call.inputs.dtype)
            with rnn.on_trial():
                _, (shared, *_), counters = attempt(variables, real, carry, x)
            made = shared, *variables[1:]

        def pure(carry: Any, x: Array) -> Any:
            results, after, _ = attempt(made, counters, carry, x)
            return results, rnn.replaced(jax.tree.leaves_with_path(made), after)

        results = rnn.run(pure, carry, call)
        if made is variables:
            return results, ()
        for target, source in zip(real, counters, strict=True):
            _merge(target, source)
        return results, made[:1]

    collections = module.variable_broadcast, module.variable_carry, *module.variable_axes
    return lift.pack(loop, collections, collections, tuple(module.split_rngs), name="scan")


def _merge(target: dict[Any, Any], source: dict[Any, Any]) -> dict[Any, Any]:
    """Copy nested dictionaries into `target`, in place."""
    for key, value in source.items():
        target[key] = _merge(target.get(key, {}), value) if isinstance(value, dict) else value
    return target
