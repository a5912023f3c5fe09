"""Runs a program that links libtorch, but does not embed Python, on the mock driver.

    scripts/with-mock-driver PYTHON scripts/mock-driver/run_libtorch.py PROGRAM [ARGUMENT...]

The mock driver registers its replacements for torch's CUDA kernels from Python. This script records
those calls, and generates a preloaded C library that replays them when the program starts.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

# isort: split
# torch imports this module during its own import, so torch must come first.
import mock_driver_pytorch

SOURCE_TEMPLATE = """
#include <stdlib.h>
void mock_driver_drain(void);
{declarations}
__attribute__((constructor)) static void install(void) {{
{calls}
  atexit(mock_driver_drain);
}}
"""


def generate_source() -> str:
    recorder = mock.Mock()
    mock_driver_pytorch._replace_kernels(recorder)
    calls = [(function, name.decode()) for function, (name,), _ in recorder.mock_calls]
    functions = {function for function, _ in calls}
    return SOURCE_TEMPLATE.format(
        declarations="\n".join(f"void {function}(const char*);" for function in functions),
        calls="\n".join(f'  {function}("{name}");' for function, name in calls),
    )


operators = Path(os.environ["MOCK_DRIVER_OPERATORS"])
library = operators.with_name("without-python.so")
# Depending on libtorch.so loads and registers its CUDA kernels before they are replaced.
libtorch = Path(torch.__file__).with_name("lib") / "libtorch.so"
compiler = "cc", "-shared", "-fPIC", "-o", library, "-Wl,--no-as-needed", libtorch, operators
subprocess.run([*compiler, "-xc", "-"], input=generate_source().encode(), check=True)
os.environ["LD_PRELOAD"] += f":{library}"
os.execv(sys.argv[1], sys.argv[1:])
