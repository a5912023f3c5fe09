"""Fused Adam and AdamW for PyTorch, bitwise identical on CUDA, HIP and CPU SIMD.

`AdamW` and `Adam` replace torch's. `FusedAdam`, `DeepSpeedCPUAdam` and `ops` replace DeepSpeed's.
"""

import importlib
from typing import TYPE_CHECKING

from . import ops
from ._adam import Adam, AdamW
from ._clip import clip_grad_norm_
from ._deepspeed_adam import DeepSpeedCPUAdam, FusedAdam
from ._native import VERSION
from ._step.diagnostics import NonFiniteWarning

__all__ = [
    "Adam",
    "AdamW",
    "DeepSpeedCPUAdam",
    "FusedAdam",
    "NonFiniteWarning",
    "clip_grad_norm_",
    "ops",
]
__version__ = VERSION

# A pickle names an object by its module, and only this module's name is stable.
for _public in (Adam, AdamW, DeepSpeedCPUAdam, FusedAdam, NonFiniteWarning, clip_grad_norm_):
    _public.__module__ = __name__

# These import optional dependencies, so they are loaded on first access.
if TYPE_CHECKING:
    from . import huggingface as huggingface
    from . import lightning as lightning
else:

    def __getattr__(name: str) -> object:
        if name in ("huggingface", "lightning"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
