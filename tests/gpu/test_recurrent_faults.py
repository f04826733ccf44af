"""The race detector is worth trusting only if it catches the faults that we plant."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.recurrent import cluster, config
from tests.support.cases import assert_matches_oracle, make_case


def nothing(*args, **kwargs):
    pass


def exchange_with_no_barrier(patch):
    wait = plgpu.barrier_wait

    def wait_unless_for_peers(barrier):
        if "cluster" not in str(barrier.dtype):
            wait(barrier)

    patch.setattr(plgpu, "barrier_arrive", nothing)
    patch.setattr(plgpu, "barrier_wait", wait_unless_for_peers)


def exchange_in_one_buffer(patch):
    send, receive = cluster.send, cluster.receive
    patch.setattr(cluster, "send", lambda exchange, _, tiles: send(exchange, 0, tiles))
    patch.setattr(
        cluster, "receive", lambda exchange, _, **options: receive(exchange, 0, **options)
    )


def no_commit_before_a_copy(patch):
    patch.setattr(plgpu, "commit_smem", nothing)


def no_wait_before_reusing_a_buffer(patch):
    wait = plgpu.wait_smem_to_gmem
    patch.setattr(
        plgpu, "wait_smem_to_gmem", lambda n, wait_read_only: None if wait_read_only else wait(n)
    )


def no_barrier_between_warpgroups(patch):
    patch.setattr(cluster, "sync_block", nothing)


def seventeen_steps():
    return make_case(steps=17, batch=1).run("interpret")


def three_blocks_of_two_warpgroups(check=False):
    case = make_case(steps=2, batch=1, hidden=192, dtype=jnp.float16)
    with mock.patch.object(config, "_MAX_CLUSTER", 4):  # Far quicker than 513 hidden units.
        if check:
            return assert_matches_oracle(case, "interpret")
        return case.run_vjp("interpret", case.random_cotangents())


@pytest.fixture
def is_caught(races, monkeypatch):
    def run(plant, work=seventeen_steps):
        plant(monkeypatch)
        if hasattr(plgpu.InterpretGPUParams, "on_race"):  # Raising would strand the other blocks.
            warning = functools.partial(plgpu.InterpretGPUParams, on_race="warn")
            monkeypatch.setattr(plgpu, "InterpretGPUParams", warning)
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(work())
        return races()

    jax.clear_caches()  # Neither a sound kernel nor a faulty one may outlive its test.
    yield run
    jax.clear_caches()


@pytest.mark.parametrize(
    "plant",
    [
        exchange_with_no_barrier,
        exchange_in_one_buffer,
        no_commit_before_a_copy,
        no_wait_before_reusing_a_buffer,
    ],
)
def test_a_planted_fault_is_caught(is_caught, plant):
    assert is_caught(plant)


def test_the_same_run_with_no_fault_is_clean(is_caught):
    assert not is_caught(nothing)


@pytest.mark.oldest_jax
def test_a_fault_between_warpgroups_is_caught(is_caught):
    assert is_caught(no_barrier_between_warpgroups, three_blocks_of_two_warpgroups)


@pytest.mark.oldest_jax
def test_an_odd_number_of_such_blocks_with_no_fault_is_clean_and_right(is_caught):
    assert not is_caught(nothing, functools.partial(three_blocks_of_two_warpgroups, check=True))
