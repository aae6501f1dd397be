"""The kernels that an engine runs on a device. Each set is imported only when it is chosen."""

import torch

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.rounding import Quantization


def kernels_for(device: str, threads: int, quantize: Quantization | None) -> Kernels:
    if device == "cpu":
        from tokenmill.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads, quantize)
    from tokenmill.kernels.cuda.backend import CudaKernels

    return CudaKernels(torch.device(device), quantize)
