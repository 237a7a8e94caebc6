"""Rough ceilings for solvers' estimates. They order candidates, and are never reported as measurements."""

from hipfind.kernels.device import Device

LAUNCH_US = 2.0


def cycles_us(device: Device, cycles: float) -> float:
    return cycles / device.target.chip.cycles_per_us


def matrix_macs_per_cu_cycle(device: Device) -> float:
    """For 16-bit types."""
    return device.target.chip.half_macs_per_cycle


def memory_us(device: Device, moved_bytes: float) -> float:
    return cycles_us(device, moved_bytes / (device.target.chip.memory_bytes_per_cycle * device.compute_units))


def vector_us(device: Device, instructions: float) -> float:
    """The time for that many single-lane instructions, spread evenly over the device."""
    return cycles_us(device, instructions / (device.target.chip.vector_macs_per_cycle * device.compute_units))
