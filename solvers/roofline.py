"""Rough ceilings for solvers' estimates. They order candidates, and are never reported as measurements."""

from hipfind.kernels.device import Device, Matrix

LAUNCH_US = 2.0
CYCLES_PER_US = 1800.0
BYTES_PER_CU_CYCLE = 16.0
VECTOR_MACS_PER_CU_CYCLE = 128.0
_MATRIX_MACS_PER_CU_CYCLE = {
    Matrix.NONE: VECTOR_MACS_PER_CU_CYCLE,
    Matrix.MFMA: 1024.0,
    Matrix.WMMA_GFX11: 512.0,
    Matrix.WMMA_GFX12: 1024.0,
    Matrix.MMA: 1280.0,
}


def matrix_macs_per_cu_cycle(device: Device) -> float:
    return _MATRIX_MACS_PER_CU_CYCLE[device.target.matrix]


def memory_us(device: Device, moved_bytes: float) -> float:
    return moved_bytes / (BYTES_PER_CU_CYCLE * device.compute_units * CYCLES_PER_US)


def vector_us(device: Device, instructions: float) -> float:
    """The time for that many single-lane instructions, spread evenly over the device."""
    return instructions / (VECTOR_MACS_PER_CU_CYCLE * device.compute_units * CYCLES_PER_US)
