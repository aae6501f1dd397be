"""Compiles the Triton kernels for an H100 at a 7B model's shapes, and runs none of them."""

from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from tokenmill.kernels.cuda.backend import CudaKernels
from tokenmill.kernels.interface import Draws, PageMap

SHARED_MEMORY = 227 << 10
launch = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.metadata.shared <= SHARED_MEMORY
    print(compiled.name)


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)

for quantize, rows, kv_dtype in [("int8", 1, torch.bfloat16), ("int4", 300, torch.int8)]:
    kernels, x = CudaKernels(torch.device("cpu"), quantize), torch.zeros(rows, 4096)
    kernels.project(x, nn.Linear(4096, 256, bias=False))
    queries, keys, zeros = x.view(rows, 32, 128), x[:, :1024].view(rows, 8, 128), x[:, 0].long()
    pages = kernels.kv_pages(2, 8, 128, torch.empty(0, dtype=kv_dtype))
    kernels.paged_attention(queries, keys, keys, pages, PageMap(zeros, zeros, zeros[None]))
kernels.grouped_linear(x[:4], torch.zeros(6, dtype=torch.int32), torch.zeros(6, 64, 4096))
kernels.rotate(queries, torch.zeros(rows, 2, 64, dtype=torch.float32))
kernels.swiglu(x, x)
floats = zeros.float()
kernels.sample(torch.zeros(1, 50_000), 50_000, Draws(floats, zeros, floats, floats, zeros))
