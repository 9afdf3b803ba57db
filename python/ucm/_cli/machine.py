"""What this machine has, found without importing torch."""

import ctypes
import errno
import mmap
import os
import tempfile
from pathlib import Path

from ucm import _native

_IO_URING_SETUP = 425  # on every architecture
_OTHER_ACCELERATORS = {
    "/dev/kfd": "An AMD GPU",
    "/dev/davinci_manager": "An Ascend NPU",
    "/dev/mtgpu.0": "A Moore Threads GPU",
    "/dev/mxcd": "A MetaX GPU",
}


def cuda_gpus() -> list[str]:
    if not _native.has_cuda_gpu():
        return []
    driver, count, names = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    driver.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace") or "NVIDIA GPU")
    return names


def has_nvidia_device() -> bool:
    return os.path.exists("/dev/nvidiactl")


def other_accelerator() -> str | None:
    return next((name for path, name in _OTHER_ACCELERATORS.items() if os.path.exists(path)), None)


def allows_io_uring() -> bool:
    """Makes no ring: only a kernel that would make one goes on to read the missing parameters."""
    system = ctypes.CDLL(None, use_errno=True)
    system.syscall(ctypes.c_long(_IO_URING_SETUP), ctypes.c_long(1), None)
    return ctypes.get_errno() == errno.EFAULT


def allows_direct_io(directory: Path) -> bool:
    """Raises if the directory cannot be written at all."""
    with tempfile.NamedTemporaryFile(dir=directory, prefix="ucm-probe-") as file:
        try:
            descriptor = os.open(file.name, os.O_WRONLY | os.O_DIRECT)
            with open(descriptor, "wb", 0) as direct, mmap.mmap(-1, mmap.PAGESIZE) as page:
                direct.write(page)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
    return True
