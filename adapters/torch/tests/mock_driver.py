"""Access to the mock driver, for tests that run under scripts/with-mock-driver."""

import ctypes
import os

import pytest

IN_USE = "MOCK_DRIVER_OPERATORS" in os.environ


def skip_if_unsupported(feature, device="cuda"):
    if IN_USE and device != "cpu":
        pytest.skip(f"the mock driver does not support {feature}")


class DriverCounts(ctypes.Structure):
    """A snapshot of `MockDriverCounts`, taken at construction."""

    _NAMES = """calls launches syncs waits allocations uploads uploaded_bytes downloads
        downloaded_bytes pageable_copies peak_device_bytes peak_pinned_bytes device_bytes
        pinned_bytes streams events modules contexts"""
    _fields_ = [(name, ctypes.c_uint64) for name in _NAMES.split()]

    def __init__(self, driver):
        driver.mock_driver_counts(ctypes.byref(self))


def load_control_library():
    """Returns the library with the functions of tests/mock-driver/control.h."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.mock_driver_fail_allocation.argtypes = [ctypes.c_uint64]
    driver.mock_driver_ignore_wait.argtypes = [ctypes.c_uint64]
    driver.mock_driver_last_injected_call.restype = ctypes.c_char_p
    return driver
