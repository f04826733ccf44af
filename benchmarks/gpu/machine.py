"""The GPU report's first jobs, which say what is being measured."""

import importlib.metadata

import jax

from jaxops._dispatch.plan import too_old_for_pallas
from jaxops._tuning import trial
from jaxops._tuning.jobs import Step, Steps, UnavailableError

_PACKAGES = ("jax", "flax", "torch", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")


def describe() -> Steps:
    """Returns the platform, the kind of device and the versions."""
    yield Step("looking for the card")
    found = {d.name: d.version for d in importlib.metadata.distributions() if d.name in _PACKAGES}
    versions = ", ".join(f"{name} {found[name]}" for name in _PACKAGES if name in found)
    return jax.default_backend(), jax.devices()[0].device_kind, versions


def identify(kernel: str) -> Steps:
    """Returns the kernel's stamp."""
    yield Step("lowering the kernel")
    if too_old := too_old_for_pallas():
        raise UnavailableError(too_old)
    return trial.current_stamp(kernel)
