"""What the LSTM keeps for its backward pass."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.support.cases import EVERYTHING, make_case
from tests.support.programs import saved_numbers

STEPS, BATCH, HIDDEN = 96, 8, 16


def saved_beside_weights(case, implementation):
    def function(weights, x, carry):
        return case._replace(weights=weights, x=x, carry=carry).run(implementation)

    weights = sum(w.size for w in jax.tree.leaves(case.weights))
    return saved_numbers(function, *case[:3]) - weights


@pytest.mark.parametrize(
    "options",
    [{}, {"time_major": True}, EVERYTHING | {"reverse": True}, {"dtype": jnp.bfloat16}],
    ids=["defaults", "time-major", "everything", "bfloat16"],
)
def test_five_numbers_are_saved_for_each_output(options, implementation):
    case = make_case(steps=STEPS, batch=BATCH, in_features=HIDDEN, hidden=HIDDEN, **options)
    saved = saved_beside_weights(case, implementation) - case.x.size
    assert 0 < saved < 5.5 * STEPS * BATCH * HIDDEN  # The half is for carries and cast weights.


def test_a_custom_activation_saves_no_more(cpu):
    case = make_case(steps=STEPS, batch=BATCH, hidden=HIDDEN, activation_fn=jax.nn.gelu)
    assert saved_beside_weights(case, None) - case.x.size < 5.5 * STEPS * BATCH * HIDDEN


@pytest.mark.parametrize("checkpoint_every", [12, 25])
def test_checkpointing_saves_one_carry_for_each_chunk(checkpoint_every, implementation):
    sizes = {"steps": STEPS, "batch": BATCH, "hidden": HIDDEN}
    case = make_case(**sizes, carry=True, checkpoint_every=checkpoint_every)
    chunks = -(-STEPS // checkpoint_every)
    padded_x = chunks * checkpoint_every * BATCH * case.x.shape[-1]
    constants = 2 * 4 * HIDDEN  # The XLA path's scale and offset for each gate.
    saved = saved_beside_weights(case, implementation) - padded_x - constants
    assert 0 < saved <= chunks * 2 * BATCH * HIDDEN


@pytest.mark.version_independent(except_for="simd")
def test_checkpointing_shrinks_the_compiled_programs_memory(implementation):
    def temporary_bytes(checkpoint_every):
        case = make_case(steps=1024, batch=BATCH, hidden=HIDDEN, checkpoint_every=checkpoint_every)

        def loss(weights, x):
            return case._replace(weights=weights, x=x).run(implementation)[0].h.sum()

        compiled = jax.jit(jax.grad(loss)).lower(case.weights, case.x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32) < temporary_bytes(None) / 4


@pytest.mark.parametrize("peephole", [False, True])
def test_xla_does_not_widen_all_bfloat16_outputs_at_each_step(cpu, peephole):
    case = make_case(steps=11, batch=5, hidden=7, dtype=jnp.bfloat16, peephole=peephole)
    run = jax.jit(lambda weights, x: jaxops.lstm(weights, x, implementation="xla"))
    updates = re.findall(
        r"(\w+)\[11,5,7\]\S* dynamic-update-slice\(", run.lower(*case[:2]).compile().as_text()
    )
    assert updates == ["u16"]
