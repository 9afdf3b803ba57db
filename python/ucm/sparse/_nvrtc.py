"""kernels.cu, compiled for one GPU and launched on torch's current stream."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ucm._errors import StoreError

try:
    from cuda.bindings import driver, nvrtc
except ImportError:
    driver = nvrtc = None

SOURCE = Path(__file__).with_name("kernels.cu")
_FIX = "install the CUDA build of torch that suits this GPU and driver, or remove ucm_sparse_config"


def _checked(action: str, outcome: Sequence[Any]) -> Any:
    status, *results = outcome
    if status:
        raise StoreError(f"sparse attention cannot {action} ({status.name}): {_FIX}")
    return results[0] if results else None


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    output = bytearray(_checked("read NVRTC's output", get_size(program)))
    _checked("read NVRTC's output", get(program, output))
    return bytes(output)


def compile_for(capability: tuple[int, int], constants: Mapping[str, int]) -> bytes:
    """To machine code, which a driver older than NVRTC can load too."""
    if nvrtc is None:
        raise StoreError(f"sparse attention on a GPU needs the package cuda-bindings: {_FIX}")
    header = SOURCE.with_name("types.h").read_bytes()
    try:
        created = nvrtc.nvrtcCreateProgram(
            SOURCE.read_bytes(), SOURCE.name.encode(), 1, [header], [b"types.h"]
        )
    except RuntimeError as error:
        raise StoreError(f"sparse attention cannot load NVRTC ({error}): {_FIX}") from error
    program = _checked("start NVRTC", created)
    try:
        options = ["--gpu-architecture=sm_{}{}".format(*capability), "--std=c++17"]
        options += [f"-D{name}={value}" for name, value in constants.items()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        if status:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            cause = log.decode(errors="replace").strip("\0\n") or status.name
            raise StoreError(
                f"sparse attention cannot compile its kernels with {options[0]} ({cause}): {_FIX}"
            )
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Module:
    """For a thread whose current device is `device`, as a worker's is."""

    def __init__(self, device: torch.device, macros: Mapping[str, int], kernels: list[str]) -> None:
        image = compile_for(torch.cuda.get_device_capability(device), macros)
        module = _checked("load its kernels", driver.cuModuleLoadData(image))
        self._device = device
        self._functions: dict[str, Any] = {}
        for name in kernels:
            found = driver.cuModuleGetFunction(module, name.encode())
            self._functions[name] = _checked(f"load its kernel {name}", found)

    def launch(
        self, name: str, grid: tuple[int, int, int], threads: int, *arguments: ctypes.Structure
    ) -> None:
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream(self._device).cuda_stream
        outcome = driver.cuLaunchKernel(
            self._functions[name], *grid, threads, 1, 1, 0, stream, ctypes.addressof(pointers), 0
        )
        _checked(f"launch its kernel {name}", outcome)
