"""The least kernel. It has a file of its own, so that tests can be collected where there is no Triton."""

import triton
import triton.language as tl


@triton.jit
def store_one(pointer):
    tl.store(pointer, 1.0)
