"""An allocator setting that speeds up training on a CPU."""

import ctypes
import os
import platform

# glibc's option number, its environment variable and our value.
_OPTIONS = ((-4, "MALLOC_MMAP_MAX_", 0), (-1, "MALLOC_TRIM_THRESHOLD_", 2**30))


def keep_freed_memory() -> None:
    """Stop glibc from handing large tensors back to the kernel, which zeroes them again at every step.

    It affects the whole process and its children, so the commands call it and the library doesn't.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    for option, variable, value in _OPTIONS:
        if variable not in os.environ:
            os.environ[variable] = str(value)
            ctypes.CDLL(None).mallopt(option, value)
