"""The language model, as two `jax.distributed` processes on loopback, learns what one does."""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from jaxlib import _jax

from examples import language_model
from tests.support.programs import quick_compiles

LOOPBACK = "127.0.0.1"


def run_the_example():
    """What each child does. Its last line lists the addresses on which it was listening."""
    # JAX's CPU collectives would listen on the address of the host's name, and have no option.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname=LOOPBACK)
    with quick_compiles():
        language_model.main()
    descriptors = [int(path.name) for path in Path("/dev/fd").iterdir()]
    print("Listening:", *filter(None, map(listening_address, descriptors)))


def listening_address(descriptor):
    """None for a file, or for a socket that is not listening."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as found:
        if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return found.getsockname()[0].removeprefix("::ffff:")
    return None


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def run_together(*commands):
    """The output of the example, run once with each list of arguments."""
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    options = {
        "cwd": Path(__file__).parents[2],
        "env": direct | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
        "stdout": subprocess.PIPE,
        "encoding": "utf-8",
    }
    with contextlib.ExitStack() as stack:
        children = []
        for arguments in commands:
            command = [sys.executable, "-m", __name__, *map(str, arguments)]
            children.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(children[-1].kill)  # If another fails, it would wait for minutes.
        outputs = [child.communicate(timeout=300)[0] for child in children]
        assert [child.returncode for child in children] == [0] * len(children)
    return outputs


def losses(output):
    """On the last batch, and on the held-out text."""
    return tuple(map(float, re.search(r"(?s)loss ([\d.]+),.*byte: LSTM ([\d.]+)", output).groups()))


@pytest.mark.long
def test_two_processes_get_the_loss_of_one(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(language_model.read_text(None)[:9000])  # Scored in one window, and in three.
    alone = [path, "--steps", 10]
    cluster = [*alone, "--coordinator", f"{LOOPBACK}:{free_port()}", "--processes", 2]
    (one,) = run_together(alone)
    first, second = run_together([*cluster, "--process-id", 0], [*cluster, "--process-id", 1])

    assert "Devices: 1 x" in one
    assert "Devices: 2 x" in first
    assert "LSTM implementation: simd" in first
    # The coordinator and the collectives. The second process prints nothing of its own.
    assert first.splitlines()[-1] == f"Listening: {LOOPBACK} {LOOPBACK}"
    assert re.findall(r"(?m)^(?!\[Gloo\]).+", second) == [f"Listening: {LOOPBACK}"]
    (last, held_out), expected = losses(first), losses(one)
    assert held_out < 6  # An untrained model needs 8 bits.
    # Each may be rounded the other way in its last printed digit.
    assert last == pytest.approx(expected[0], abs=0.011)
    assert held_out == pytest.approx(expected[1], abs=0.0011)


if __name__ == "__main__":
    run_the_example()
