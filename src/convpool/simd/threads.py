"""PyTorch's pool of threads: where to find it, and how to get it through a fork."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import torch

_OMP_PAUSE_SOFT = 1


def _library_name() -> str:
    """conda keeps it outside `torch/lib`. But it is loaded already, so its bare name finds it."""
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    beside_torch = Path(torch.__file__).parent / "lib" / name
    return str(beside_torch) if beside_torch.exists() else name


def _function(name: str) -> "ctypes._NamedFuncPointer | None":
    """A C function of PyTorch or of a library that it uses."""
    try:
        return ctypes.CDLL(_library_name())[name]
    except (OSError, AttributeError):
        return None


def parallel_for_address() -> int | None:
    function = _function("torch_parallel_for")
    if function is None:
        warnings.warn(
            f"convpool runs on one thread: it found no torch_parallel_for in {_library_name()}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def _prepare_for_forks() -> None:
    """A child inherits GNU OpenMP's pool without its threads, and would wait for them for ever.

    So the parent ends them first, and each side starts new ones when it next needs them. Where
    OpenMP is too old for that, the child keeps to one thread.
    """
    if end_threads := _function("omp_pause_resource_all"):
        os.register_at_fork(before=functools.partial(end_threads, _OMP_PAUSE_SOFT))
    else:
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))


if hasattr(os, "register_at_fork"):
    _prepare_for_forks()
