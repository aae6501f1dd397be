"""GPUs, by their makers' data sheets."""

from typing import NamedTuple

from tokenmill.errors import UserError


class Gpu(NamedTuple):
    name: str
    memory: float  # bytes
    flops: float  # dense bf16, which published MFU figures divide by
    bandwidth: float  # bytes/s
    price: float  # dollars an hour: a round figure, for want of the user's own


# Of two that a driver's name matches, the first is meant.
GPUS = [
    Gpu("B200", 180e9, 2250e12, 7700e9, 6),
    Gpu("H200", 141e9, 989e12, 4800e9, 4),
    Gpu("H100-NVL", 94e9, 835e12, 3900e9, 3),
    Gpu("H100-PCIe", 80e9, 756e12, 2000e9, 2.5),
    Gpu("H100", 80e9, 989e12, 3350e9, 3),
    Gpu("A100-40GB", 40e9, 312e12, 1555e9, 1.5),
    Gpu("A100", 80e9, 312e12, 2039e9, 2),
    Gpu("L40S", 48e9, 362e12, 864e9, 1.5),
    Gpu("L4", 24e9, 121e12, 300e9, 0.75),
    Gpu("RTX-4090", 24e9, 165e12, 1008e9, 0.5),
]


def gpu_named(name: str) -> Gpu:
    """`NAME`, or `NAME=PRICE`."""
    name, _, price = name.partition("=")
    gpu = next((gpu for gpu in GPUS if _words(gpu.name) == _words(name)), None)
    if gpu is None:
        raise UserError(f"--gpu {name}: choose among {', '.join(gpu.name for gpu in GPUS)}")
    if price and not price.replace(".", "", 1).isdecimal():
        raise UserError(f"--gpu {name}={price}: give dollars an hour, as in {name}=2.50")
    return gpu._replace(price=float(price or gpu.price))


def gpu_reported_as(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS if _words(gpu.name) <= _words(device_name)), None)


def _words(name: str) -> set[str]:
    return set(name.lower().replace("-", " ").split())
