"""Every use of Triton's internals: device facts, the assembler, and launches of a kept compiled kernel."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from torch.autograd.profiler import record_function
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from fusedlinear.planning.problem import H100, Device
from fusedlinear.runtime.settings import LAUNCH, state
from fusedlinear_kernels.portable import INTERPRETED

REGISTERS = 65536  # of a multiprocessor
MOST_THREAD_REGISTERS = 255
RESERVED_SHARED_BYTES = 1024  # that the system takes for each program
MOST_WARPS = 48  # that every supported multiprocessor can hold
TENSOR_MEMORY_COLUMNS = 512

HOPPER, BLACKWELL = 90, 100
FIRST_TRITON_FOR_BLACKWELL = (3, 8)
# Earlier assemblers can give Hopper's matrix instructions descriptors from unwritten or stale registers.
FIRST_SOUND_ASSEMBLER = (12, 9)

VERSION: str = triton.__version__

# Triton publishes a kernel's launcher before its handle, so a second thread must wait for the first.
_COMPILING = threading.RLock()


class KernelError(RuntimeError):
    """A kernel could not be compiled or loaded, or gave a wrong result."""

    @property
    def lacks_resources(self) -> bool:
        """Whether it needs more shared memory or tensor memory than the GPU has."""
        return isinstance(self.__cause__, triton.OutOfResources)


@functools.cache
def device_facts(device: torch.device) -> Device:
    """The facts of the GPU that would run kernels on `device`'s tensors. Raises if there is none."""
    if INTERPRETED:
        return H100._replace(name="interpreter")
    with on_device(device):
        target = driver.active.get_current_target()
        if target.backend != "cuda":
            raise KernelError(f"Triton targets {target.backend}, and the kernels need an NVIDIA GPU")
        if driver.active.get_active_torch_device().type != device.type:
            raise KernelError(f"x is on {device}, and Triton runs on CUDA tensors")
        properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"sm_{target.arch}"
    if target.arch >= BLACKWELL and _release(".".join(VERSION.split(".")[:2])) < FIRST_TRITON_FOR_BLACKWELL:
        # Older releases run out of tensor memory on sm_100, and emulate TMA on sm_120.
        raise KernelError(f"{name} needs Triton 3.8 or later, and this is {VERSION}")
    return Device(name, target.arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton compiles for and launches on the current device. The index -1 changes nothing."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _needs_newer_assembler(capability: int) -> bool:
    """Whether Triton's assembler for this GPU is unsound, and its one for Blackwell can serve."""
    tools = triton.knobs.nvidia
    if capability != HOPPER or (usual := _release(tools.ptxas.version)) >= FIRST_SOUND_ASSEMBLER:
        return False
    try:
        newer = _release(tools.ptxas_blackwell.version)
    except RuntimeError:  # a build of Triton that has none
        return False
    # A driver loads machine code up to its own major release, which is at least torch's.
    loadable = max(usual[0], _release(torch.version.cuda or "0")[0])
    return newer >= FIRST_SOUND_ASSEMBLER and newer[0] <= loadable


@functools.cache  # by identity: Triton keeps one object for each variant and device
def _reassembled(compiled: Any) -> Any:
    """The same PTX, assembled by Blackwell's assembler and cached under a key of its own.

    Triton's setting for the assembler holds for the whole process, so changing it even for a moment would
    reach kernels that other threads compile, and the keys that they are cached under.
    """
    if "ptx" not in compiled.asm:  # TRITON_STORE_BINARY_ONLY is set
        return compiled
    backend = make_backend(GPUTarget("cuda", BLACKWELL, 32))  # its target picks the assembler
    key = hashlib.sha256(f"fusedlinear-{compiled.hash}-{backend.hash()}".encode()).hexdigest()
    cache, name = get_cache_manager(key), f"{compiled.name}.cubin"
    path = cache.get_file(name)
    if path is None:
        # The metadata holds the options that the kernel was compiled with.
        path = cache.put(backend.make_cubin(compiled.asm["ptx"], {}, compiled.metadata, HOPPER), name)
    return CompiledKernel(compiled.src, compiled.metadata_group | {name: path}, key)


def as_given(tensor: Tensor) -> Tensor:
    return tensor


class Kernel:
    """One compiled variant of a kernel.

    It compiles for the first arguments that it meets. Later ones must specialise alike (dtypes, alignment,
    integers that are 1 or multiples of 16), which the key of the route that owns it makes sure of.
    """

    def __init__(
        self, function: Any, device: Device, warps: int, stages: int = 1, roomy: bool = False
    ) -> None:
        """`roomy` allows all 255 registers. Otherwise ptxas may spill some to raise occupancy."""
        self._function, self._device = function, device
        self._options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        self._options |= {"maxnreg": MOST_THREAD_REGISTERS} if roomy else {}
        self._compiled: Any = None
        # Once compiled, addresses serve in place of tensors, which spares the driver a look-up for each.
        self.pointer: Callable[[Tensor], Tensor | int] = as_given
        self.launch: Callable[[int, int, tuple[Any, ...]], None] = self._first_launch
        self._wave = device.multiprocessors if INTERPRETED else 0

    def wave(self, arguments: tuple[Any, ...]) -> int:
        """How many programs the device runs at once."""
        if not self._wave:
            self._compile(arguments)
        return self._wave

    def spilled_bytes(self, arguments: tuple[Any, ...]) -> int:
        """The bytes that each thread spills, as the assembler reports."""
        if INTERPRETED:
            return 0
        self._compile(arguments)
        return 4 * self._compiled.n_spills

    def _first_launch(self, grid_x: int, grid_y: int, arguments: tuple[Any, ...]) -> None:
        if INTERPRETED:
            # The interpreter keeps its state in globals, and computes both sides of a `where` in NumPy.
            with _COMPILING, np.errstate(all="ignore"), record_function(LAUNCH):
                self._function[grid_x, grid_y](*arguments, **self._options)
        else:
            self._compile(arguments)
            self.launch(grid_x, grid_y, arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        with _COMPILING:
            if self._compiled is not None:  # another thread was quicker, and `arguments` may hold addresses
                return
            try:
                compiled, run = self._loaded(arguments, self._options)
            except Exception as error:
                raise KernelError(f"Triton could not build {self._function.__name__}: {error}") from error
            self._keep(compiled, run)

    def _loaded(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Callable[..., None]]:
        """The compiled kernel and its launcher. A pipeline too deep for shared memory gets a stage less."""
        compiled = self._function.warmup(*arguments, grid=(1,), **options)
        if compiled.metadata.shared > self._device.shared_bytes and options["num_stages"] > 1:
            return self._loaded(arguments, options | {"num_stages": options["num_stages"] - 1})
        if _needs_newer_assembler(compiled.metadata.target.arch):
            compiled = _reassembled(compiled)
        return compiled, compiled.run  # asking for the launcher loads it onto the device

    def _keep(self, compiled: Any, run: Callable[..., None]) -> None:
        handle, metadata = compiled.function, compiled.packed_metadata
        stream, index = driver.active.get_current_stream, driver.active.get_current_device()

        def launch(grid_x: int, grid_y: int, arguments: tuple[Any, ...]) -> None:
            run(grid_x, grid_y, 1, stream(index), handle, metadata, None, None, None, *arguments)
            if state.calls is not None:
                with record_function(LAUNCH):
                    pass

        self._wave = self._device.multiprocessors * _occupancy(compiled, self._device)
        self.launch = launch
        self._compiled = compiled  # unloads when it is collected
        self.pointer = Tensor.data_ptr


def _occupancy(compiled: Any, device: Device) -> int:
    metadata = compiled.metadata
    registers = triton.cdiv(max(compiled.n_regs, 1), 8) * 8 * 32 * metadata.num_warps
    limits = (
        REGISTERS // registers,
        (device.shared_bytes + RESERVED_SHARED_BYTES) // (metadata.shared + RESERVED_SHARED_BYTES),
        MOST_WARPS // metadata.num_warps,
        TENSOR_MEMORY_COLUMNS // (getattr(metadata, "tmem_size", None) or 1),
    )
    return max(1, min(limits))
