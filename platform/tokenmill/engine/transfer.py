"""Moves a step's small arrays between the host and the device, without waiting for the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def overwrite(target: Tensor, values: np.ndarray) -> None:
    """Fills the first rows and columns of `target`."""
    corner = tuple(map(slice, values.shape))
    if target.is_cpu:  # through numpy, which wakes no threads to compete with the kernels
        target.numpy()[corner] = values
    else:
        target[corner] = upload(values, target.device)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Starts a copy. The function returned waits for that, and not for work queued after it."""
    if tensor.is_cpu:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def wait() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return wait
