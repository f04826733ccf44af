"""The race detector is worth trusting only if it catches the faults that we plant."""

import functools

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.lstm import cluster
from tests.support.cases import make_case


def nothing(*args, **kwargs):
    pass


def mail_with_no_barrier(patch):
    wait = plgpu.barrier_wait

    def wait_unless_for_mail(barrier):
        if "cluster" not in str(barrier.dtype):
            wait(barrier)

    patch.setattr(plgpu, "barrier_arrive", nothing)
    patch.setattr(plgpu, "barrier_wait", wait_unless_for_mail)


def mail_in_one_slot(patch):
    send, receive = cluster.send, cluster.receive
    patch.setattr(cluster, "send", lambda box, _, tiles: send(box, 0, tiles))
    patch.setattr(cluster, "receive", lambda box, _, **options: receive(box, 0, **options))


def no_commit_before_a_copy(patch):
    patch.setattr(plgpu, "commit_smem", nothing)


def no_wait_before_reusing_a_slot(patch):
    wait = plgpu.wait_smem_to_gmem
    patch.setattr(plgpu, "wait_smem_to_gmem", lambda n, **_: None if n else wait(0))


@pytest.fixture
def is_caught(races, monkeypatch):
    def run(plant):
        plant(monkeypatch)
        if hasattr(plgpu.InterpretGPUParams, "on_race"):  # Raising would strand the other blocks.
            warning = functools.partial(plgpu.InterpretGPUParams, on_race="warn")
            monkeypatch.setattr(plgpu, "InterpretGPUParams", warning)
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(make_case(steps=17, batch=1).run("interpret"))
        return races()

    jax.clear_caches()  # Neither a sound kernel nor a faulty one may outlive its test.
    yield run
    jax.clear_caches()


@pytest.mark.parametrize(
    "plant",
    [
        mail_with_no_barrier,
        mail_in_one_slot,
        no_commit_before_a_copy,
        no_wait_before_reusing_a_slot,
    ],
)
def test_a_planted_fault_is_caught(is_caught, plant):
    assert is_caught(plant)


def test_the_same_run_with_no_fault_is_clean(is_caught):
    assert not is_caught(nothing)
