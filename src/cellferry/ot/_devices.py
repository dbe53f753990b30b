"""Chooses the kernel of a device."""

from typing import get_args

from ._checks import require_choice
from ._cpu.kernel import CpuKernel
from ._kernel import Kernel, Layout
from ._types import Device


def kernel_on(device: Device, layout: Layout, epsilon: float) -> Kernel:
    """The kernel of a cost at `epsilon`."""
    require_choice(device, get_args(Device), "device")
    return CpuKernel(layout, epsilon)
