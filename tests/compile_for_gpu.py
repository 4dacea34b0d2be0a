"""Compiles for sm_90, with no GPU, each Triton launch that a set of operations makes. Prints the kernels' names."""

import sys

import torch
import triton
from support import skewed
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import sparsa
from sparsa.kernels import gpu
from sparsa.kernels.backends import forced

SHARED_MEMORY = 227 * 1024
compiled = {}


def compile_only(kernel, programs, device, *arguments, num_warps=4, num_stages=3, **constants):
    given = dict(zip(kernel.arg_names, arguments))
    constants |= {name: value for name, value in given.items() if value is None or (type(value) is int and value == 1)}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    key = kernel.fn.__module__.rpartition(".")[2] + kernel.fn.__name__, str(signature), str(constants)
    if key not in compiled:
        options = {"num_warps": num_warps, "num_stages": num_stages}
        compiled[key] = code = triton.compile(
            ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options
        )
        assert code.metadata.shared <= SHARED_MEMORY, key
        assert "atom." not in code.asm["ptx"], key
        if "block" in key[0] and "bf16" in key[1]:
            assert "mma" in code.asm["ptx"], key
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.shape == (300, 33) and not argument.is_floating_point():
            argument.zero_()  # the winners of a maximum are used as indices


for name, module in list(sys.modules.items()):
    if name.startswith(gpu.__name__ + "."):
        module.launch = compile_only


def operations(dtype, thorough):
    def tensor(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    A = skewed(dtype=dtype).requires_grad_()
    blocks = sparsa.random((256, 256), nnz=3, blocksize=64, dtype=dtype).requires_grad_()
    yield A @ tensor(200, 128)
    yield blocks @ tensor(256, 128)
    yield sparsa.attention(A, tensor(300, 4, 32), tensor(200, 4, 32), tensor(200, 4, 32), dropout_p=0.1)
    yield sparsa.attention(blocks, tensor(256, 2, 64), tensor(256, 2, 64), tensor(256, 2, 64), dropout_p=0.1)
    if thorough:
        yield A @ tensor(200)
        yield sparsa.bspmm(A.with_values(tensor(A.nnz, 4)), tensor(200, 7, 4))
        yield A.softmax(1).values
        yield sparsa.spmm(A, tensor(200, 33), "max")
        yield (A @ A.T).values


with forced("gpu"):
    for dtype in sys.argv[1:]:
        for out in operations(getattr(torch, dtype), thorough=dtype == sys.argv[1]):
            out.sum().backward()
print(*sorted({key[0] for key in compiled}))
