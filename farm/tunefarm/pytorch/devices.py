"""Translates PyTorch's devices into the farm's terms."""

import torch

from tunefarm.core.backends import CPU
from tunefarm.runtime.cuda.gpu import visible_gpus

KERNEL_DEVICES = ("cpu", "cuda")
"""PyTorch's names for the kinds of device that have kernels."""
HOST = torch.device("cpu")


def gpu_ordinal(device: torch.device) -> int | None:
    return None if device.type == HOST.type else device.index


def target_of(device: torch.device) -> str:
    ordinal = gpu_ordinal(device)
    return CPU.name if ordinal is None else visible_gpus()[ordinal].target.device_class
