"""The tiled second derivative and the Triton kernel, against autograd on plain attention."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cafm.cli.bench.measure import extra_bytes
from cafm.derivatives import attention
from tests.helpers import CPU, ROOT, relative_error

# (head size, tokens, masked): SiT-B, SiT-XL's D, JiT-H, and Z-Image's 1,024 tokens with text
SHAPES = [(64, 256, False), (72, 257, False), (80, 288, False), (128, 1024 + 32, True)]


def problem(size, tokens, masked, dtype=torch.float64, device="cpu", batch=2, heads=2):
    generator = torch.Generator().manual_seed(0)
    tensors = (
        torch.randn(7, batch, tokens, heads, size, generator=generator).transpose(2, 3).to(device, dtype)
    )
    mask = torch.rand(batch, 1, 1, tokens, generator=generator) < 0.8
    mask[0, ..., : tokens // 3] = False  # whole tiles, at the start
    return tensors, mask.to(device) if masked else None


def twice(function, tensors, mask):
    """The output, the pullback, and the pullback's derivative."""
    g, q, k, v = (x.detach().requires_grad_() for x in tensors[:4])
    with sdpa_kernel(SDPBackend.MATH):
        output = function(q, k, v, mask)
    pulled = torch.autograd.grad(output, (q, k, v), g, create_graph=True)
    return output, *pulled, *torch.autograd.grad(pulled, (g, q, k, v), list(tensors[4:]))


def worst_error(method, tensors, mask):
    with attention.using(method):
        actual = twice(attention.attend, tensors, mask)
    expected = twice(scaled_dot_product_attention, tensors.double(), mask)
    return max(relative_error(ours, theirs.detach()) for ours, theirs in zip(actual, expected, strict=True))


@pytest.mark.parametrize("method", ["plain", "tiled"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_portable_methods(method, shape):
    assert worst_error(method, *problem(*shape, heads=1)) < 1e-12


def test_tiled_with_a_mask_for_each_query_and_in_bf16():
    tensors, _ = problem(16, 200, False)
    assert worst_error("tiled", tensors, torch.ones(200, 200, dtype=torch.bool).tril()) < 1e-12
    assert worst_error("tiled", tensors.bfloat16(), None) < 0.02


@pytest.fixture
def one_thread():
    """Torch's fused attention takes a buffer of 1 MiB for each thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_tiled_memory_grows_with_the_tokens_and_not_with_their_square(one_thread):
    def peak(tokens):
        tensors, _ = problem(16, tokens, False, torch.float32, batch=1, heads=1)
        return extra_bytes(lambda: twice(attention.attend, tensors, None), CPU)

    assert peak(4096) < 4096**2 * 4 / 4  # a quarter of one float32 matrix of weights
    assert peak(4096) < 4.2 * peak(1024)


def in_interpreter(shapes):
    """Triton chooses its interpreter when it is imported, so this needs a process of its own."""
    pytest.importorskip("triton")
    code = f"""
from tests.derivatives.test_attention import *
for *shape, batch, heads in {shapes}:
    print(worst_error("triton", *problem(*shape, torch.float32, batch=batch, heads=heads)))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [float(line) for line in done.stdout.split()]


def test_the_kernel_in_the_interpreter():
    errors = in_interpreter([(72, 65, False, 1, 1), (24, 100, True, 2, 2)])
    assert len(errors) == 2 and max(errors) < 1e-5


@pytest.mark.slow
def test_the_kernel_in_the_interpreter_at_full_sizes():
    errors = in_interpreter([(*shape, 1, 1) for shape in SHAPES])
    assert len(errors) == len(SHAPES) and max(errors) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "tokens", "dtype"),
    [(64, 256, "bf16"), (72, 257, "bf16"), (80, 288, "fp32"), (128, 1056, "bf16")],
)
def test_the_kernel_compiles_for_sm_90_and_fits_its_shared_memory(size, tokens, dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from cafm.derivatives import attention_kernel

    constants = attention_kernel.launch_options(size, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    constants |= {"PRODUCTS": "tf32", "queries": tokens, "keys": tokens}
    for kernel in (attention_kernel.by_queries, attention_kernel.by_keys):
        types = [f"*{dtype}"] * 9 + ["*fp32", "*fp32", "fp32", "i32"] + ["constexpr"] * 6
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("method", ["plain", "tiled", "triton"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_on_a_gpu(shape, method, dtype, tolerance):
    assert worst_error(method, *problem(*shape, dtype, "cuda")) < tolerance


def test_a_gpu_takes_few_large_tiles_within_its_budget():
    q = torch.empty(4, 30, 1536, 128, device="meta")  # a micro-batch of Z-Image
    assert attention.gpu_tile(q, q) == 512
    assert attention.gpu_tile(q[:1], q[:1]) == 1536
    assert attention.gpu_tile(q.repeat(64, 1, 1, 1), q) == attention.TILE
