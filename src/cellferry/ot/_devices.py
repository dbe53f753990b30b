"""Chooses the kernel of a device."""

from importlib.util import find_spec
from typing import Any, get_args

from ._checks import require_choice
from ._cpu.kernel import CpuKernel
from ._kernel import Kernel, Layout
from ._types import Device


def kernel_on(device: Device, layout: Layout, epsilon: float) -> Kernel:
    """The kernel of a cost at `epsilon`."""
    require_device(device)
    if device == "cpu":
        return CpuKernel(layout, epsilon)
    from ._cuda.kernel import CudaKernel

    return CudaKernel(layout, epsilon, _gpu())


def require_device(device: Device) -> None:
    """Refuse a device that is unknown, or that this machine cannot use."""
    require_choice(device, get_args(Device), "device")
    if device == "cuda":
        _gpu()


def _gpu() -> Any:
    """torch's current GPU."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise ImportError(f'device="cuda" needs {" and ".join(missing)}: on Linux, pip install "cellferry[gpu]".')
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError(f'device="cuda" needs an NVIDIA GPU, but torch {torch.__version__} finds none.')
    return torch.device("cuda", torch.cuda.current_device())
