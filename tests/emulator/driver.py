"""Connects the null driver's launches to the emulator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import threading
import weakref
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from dry_gpu import DryGpu
from emulator import matrix, movement, scalar  # noqa: F401  (they register their instructions)
from emulator.memory import Global
from emulator.program import Program, Threads


class _LaunchConfig(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared_bytes", ctypes.c_uint))


# The configuration, the function's handle, and a pointer to each argument.
_OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_LaunchConfig), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)
_parse = functools.lru_cache(maxsize=64)(Program)


def _new_tensors() -> list[torch.Tensor]:
    """Those made since the garbage collector's last freeze."""
    return [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]


class EmulatedGpu(DryGpu):
    """A launch returns when its kernel has finished, and raises `Fault` if the kernel did wrong.

    To plant a fault, set `edit` to a function from PTX to PTX. It is applied at each launch.
    """

    def __init__(self, gpu: str = "h100") -> None:
        super().__init__(gpu)
        from triton import knobs
        from triton.runtime import driver

        self.ptx: dict[int, str] = {}  # by function handle
        self.edit: Callable[[str], str] = lambda ptx: ptx
        self._old_tensors: list[weakref.ref[torch.Tensor]] = []
        self._failed = failed = threading.local()

        class Launcher(driver.active.launcher_cls):
            """An exception cannot pass through C, so it waits in `failed` until the launcher returns."""

            def __call__(self, *arguments: Any) -> None:
                super().__call__(*arguments)
                if "error" in vars(failed):
                    raise vars(failed).pop("error")

        driver.active.launcher_cls = Launcher
        knobs.runtime.kernel_load_end_hook.add(self._keep_ptx)
        self._callback = _OnLaunch(self._on_launch)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._libcuda, "on_launch").value = address
        self.skip_old_objects()

    def skip_old_objects(self) -> None:
        """Each launch searches Python's objects for tensors. Leave out those made so far."""
        self._old_tensors += map(weakref.ref, _new_tensors())
        gc.freeze()

    def _tensor_extents(self) -> list[tuple[int, int]]:
        extents = []
        for tensor in (*_new_tensors(), *(reference() for reference in self._old_tensors)):
            if tensor is not None and tensor.is_cpu:
                with contextlib.suppress(RuntimeError):  # sparse tensors and tracers' wrappers have no memory
                    storage = tensor.untyped_storage()
                    extents.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return extents

    def _keep_ptx(self, module: int, function: int, name: str, files: dict[str, str], *_: Any) -> None:
        self.ptx[function] = Path(files[f"{name}.ptx"]).read_text()

    def _on_launch(self, config: Any, function: int, pointers: Any) -> int:
        try:
            self._run(_parse(self.edit(self.ptx[function])), config.contents, pointers)
        except BaseException as error:  # an interrupt or a time limit too
            self._failed.error = error
        return 0

    def _run(self, program: Program, config: _LaunchConfig, pointers: Any) -> None:
        memory = Global(self._tensor_extents() + [byte_bounds(table) for table in program.tables.values()])
        arguments = {
            name: ctypes.string_at(pointers[at], size)
            for at, (name, size) in enumerate(program.kernel.parameters.items())
        }
        sizes = {"%ntid.x": config.block[0]}
        sizes |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", config.grid, strict=True)}
        with np.errstate(all="ignore"):
            for x, y, z in product(*map(range, config.grid)):
                place = {"%ctaid.x": x, "%ctaid.y": y, "%ctaid.z": z}
                Threads(program, arguments, sizes | place, memory, config.shared_bytes).run()
