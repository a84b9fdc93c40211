"""Kinds of devices, by the figures that decide how long a step takes."""

from dataclasses import dataclass, replace

GIB = 1 << 30


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are for a second, and those of links for one direction."""

    name: str
    memory: int  # bytes
    operations: float  # at its peak: in 16 bits on a GPU, in float32 on a CPU
    memory_rate: float
    link_rate: float  # to a device of the same machine
    network_rate: float = 25e9  # to one of another machine: 200 Gbit/s for each device
    efficiency: float = 0.55  # the share of the peak that a model's products reach
    latency: float = 2e-5  # of a collective
    layer_seconds: float = 3e-4  # for Python to start one layer's work in a forward pass
    cores: int | None = None  # only for CPUs: those that all of the job's processes share

    @property
    def gpu_bytes(self) -> int | None:
        return None if self.cores else self.memory

    def with_memory(self, memory: int) -> "Hardware":
        return replace(self, memory=memory)

    def __str__(self) -> str:
        return f"{self.name} with {self.memory / GIB:.3g} GiB"


# NVIDIA's figures: GiB, dense TFLOP/s, and GB/s of memory and of NVLink or PCIe. A longer name stands before its start.
GPUS = tuple(
    Hardware(name, gib * GIB, teraflops * 1e12, memory * 1e9, link * 1e9)
    for name, gib, teraflops, memory, link in (
        ("H100 PCIe", 80, 756, 2000, 64),
        ("H100 NVL", 93, 835, 3900, 64),
        ("H200 NVL", 140, 835, 4800, 64),
        ("H100", 80, 989, 3350, 450),
        ("H200", 140, 989, 4800, 450),
        ("H800", 80, 989, 3350, 200),
        ("H20", 95, 148, 4000, 450),
        ("A100", 80, 312, 2039, 300),
        ("GB200", 184, 2500, 8000, 900),
        ("B200", 178, 2250, 8000, 900),
    )
)


def find_gpu(text: str) -> Hardware | None:
    """The one that a device's or a profile's name mentions. A slice of a GPU is none of them."""
    words = text.upper().replace("-", " ")
    return next((gpu for gpu in GPUS if gpu.name.upper() in words and "MIG" not in words), None)


def other_gpu(name: str, memory: int, operations: float) -> Hardware:
    """One that is not listed is taken to sit on PCIe, with memory as fast for its arithmetic as an A100's."""
    return Hardware(name, memory, operations, memory_rate=operations / 150, link_rate=32e9)


def cpu(cores: int, memory: int) -> Hardware:
    """A process on one core. Its collectives are copies through the kernel, which take that core's time."""
    return Hardware(
        "CPU process", memory, 60e9, 5e9, 0.5e9, 0.5e9, efficiency=0.8, latency=1e-3, layer_seconds=1e-3, cores=cores
    )
