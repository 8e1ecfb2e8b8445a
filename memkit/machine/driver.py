"""Asks the CUDA driver which devices it shows. That starts the driver, so this file also runs as a script."""

import ctypes
import sys
import uuid

_NO_DEVICE = 100


def shown_uuids() -> list[str] | None:
    """In CUDA's order, without their ``GPU-`` or ``MIG-``. ``None`` if the driver does not answer."""
    count, raw, found = ctypes.c_int(), ctypes.create_string_buffer(16), []
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
            return [] if status == _NO_DEVICE else None
        for ordinal in range(count.value):
            driver.cuDeviceGetUuid_v2(raw, ordinal)
            found.append(str(uuid.UUID(bytes=raw.raw)))
    except (OSError, AttributeError):
        return None
    return found


if __name__ == "__main__":
    print(*shown_uuids() or ())
