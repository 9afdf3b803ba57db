"""NVRTC, the driver and torch's stream, for CudaKernels on a machine with no GPU."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

from ucm.sparse import _nvrtc

HERE = Path(__file__).parent
STREAM = 0x57
ENTRY = """
extern "C" void enter_{0}(void **given)
{{
    {0}(*(ucm_sparse_model *)given[0], *(ucm_sparse_batch *)given[1], *(call *)given[2]);
}}
"""


class StandInGpu:
    def __init__(self, folder):
        self._folder, self._launches = folder, 0
        self._threads = self._build(
            "threads", "-O2", "-fcf-protection=none", HERE / "stand_in_threads.cpp"
        )
        self._play = ctypes.CDLL(self._threads).play
        self._play.restype = ctypes.c_bool
        names = re.findall(r"^KERNEL\((\w+)", _nvrtc.SOURCE.read_text(), re.MULTILINE)
        includes = f'#include "stand_in_cuda.h"\n#include "{_nvrtc.SOURCE}"\n'
        (folder / "entries.cpp").write_text(includes + "".join(map(ENTRY.format, names)))
        self._compile = functools.cache(self._compile)

    def install(self, monkeypatch):
        driver = SimpleNamespace(
            cuModuleLoadData=lambda image: (0, ctypes.CDLL(image)),
            cuModuleGetFunction=lambda module, name: (0, module[f"enter_{name.decode()}"]),
            cuLaunchKernel=self._launch,
        )
        stream = SimpleNamespace(cuda_stream=STREAM, record_event=Event)
        monkeypatch.setattr(_nvrtc, "driver", driver)
        monkeypatch.setattr(_nvrtc, "compile_for", lambda _, given: self._compile(**given))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)

    def _build(self, name, *arguments):
        library = self._folder / f"{name}.so"
        flags = ["-std=c++17", "-shared", "-fPIC", f"-I{HERE}", f"-I{HERE.parents[1]}/src"]
        subprocess.run(["c++", *flags, *arguments, "-o", library], check=True)
        return str(library)

    def _compile(self, **constants):
        name = "-".join(map(str, constants.values()))
        flags = [f"-D{name}={value}" for name, value in constants.items()]
        # Or else the libraries of all models would share the first one's shared memory.
        flags += ["-fno-gnu-unique", "-Wl,-Bsymbolic"]
        return self._build(name, *flags, self._folder / "entries.cpp", self._threads)

    def _launch(self, function, x, y, z, threads, *rest):
        *unused, stream, arguments, extra = rest
        assert (unused, stream, extra) == ([1, 1, 0], STREAM, 0)
        assert min(x, y, z) > 0
        self._launches += 1
        grid, backwards = (ctypes.c_uint * 3)(x, y, z), self._launches % 3 == 0
        assert self._play(function, grid, threads, ctypes.c_void_p(arguments), backwards)
        return (0,)


class Event:
    """It is reached only when it is waited for."""

    reached = False

    def query(self):
        return self.reached

    def synchronize(self):
        self.reached = True
