"""Round float32 to TF32 before a matmul. The tensor cores would truncate it, which is biased."""

from typing import Any

from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.launch import interpreted


def round_in_xla(x: Array) -> Array:
    if x.dtype != "float32":
        return x
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


def round_in_kernel(x: Array, layout: Any) -> Array:
    return round_in_xla(x) if interpreted() else ptx.elementwise("cvt.rn.tf32.f32", x, layout)
