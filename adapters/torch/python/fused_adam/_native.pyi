# The Rust source in adapters/torch/src documents each of these. stubtest checks this file.

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, final

from torch import Tensor
from typing_extensions import CapsuleType

__all__ = [
    "SUM_WORDS",
    "VERSION",
    "AccumulationBatch",
    "AddResult",
    "Device",
    "DeviceGroup",
    "DriverOutOfMemory",
    "ForeignTensor",
    "MappedMemory",
    "PendingStep",
    "ScanCache",
    "StateRequirements",
    "StateSpec",
    "Stepper",
    "StorageKind",
    "TensorList",
    "begin",
    "describe_param",
    "get_gpu_backends",
    "get_unscale_factor",
    "list_state_specs",
    "load_libtorch",
    "parse_moments",
    "validate_group",
    "validate_initial_group",
]

VERSION: str
SUM_WORDS: int

_Group: TypeAlias = dict[str, Any]
_Position: TypeAlias = tuple[int, int]
_ParamGrad: TypeAlias = tuple[_Position, Tensor, Tensor]

# Devices

def load_libtorch(path: str, sample: Tensor) -> tuple[bool, bool]: ...
def get_gpu_backends() -> dict[str, str]: ...

class DriverOutOfMemory(RuntimeError): ...

@final
class Device:
    def __new__(cls, gpu_index: int | None = None, *, is_hip: bool = False) -> Device: ...
    def describe(self, thread_count: int) -> str: ...

@final
class DeviceGroup:
    gpu_index: int | None
    foreign_index: int | None
    sharding: int | None

@final
class ForeignTensor:
    def __new__(cls, tensor: Tensor, address: int) -> ForeignTensor: ...

@final
class MappedMemory:
    def __new__(cls, device: Device, size: int, stream: int) -> MappedMemory: ...
    @staticmethod
    def find(address: int) -> MappedMemory | None: ...
    def to_dlpack(self, device_type: int, device_index: int) -> CapsuleType: ...

# Options

def describe_param(param_groups: list[_Group], position: _Position) -> str: ...
def parse_moments(value: object) -> str: ...
def validate_group(group: _Group, defaults: _Group) -> None: ...
def validate_initial_group(group: _Group, defaults: _Group) -> None: ...

# State

@final
class StorageKind:
    COUNTER: ClassVar[StorageKind]
    ELEMENTWISE: ClassVar[StorageKind]
    QUANTIZED: ClassVar[StorageKind]
    REMAINDER: ClassVar[StorageKind]

@final
class StateSpec:
    name: str
    option: str | None
    key: str
    accepted_keys: list[str]
    kind: StorageKind
    dtype: str
    weight_dtype: str
    block_size: int
    def get_nbytes(self, numel: int) -> int: ...
    def encode(self, values: Tensor) -> bytearray: ...
    def decode(self, encoded: Tensor, numel: int) -> bytearray: ...
    def join_master(self, weight: Tensor, remainder: Tensor) -> bytearray: ...
    def split_master(self, master: Tensor) -> tuple[bytearray, bytearray]: ...

def list_state_specs() -> list[StateSpec]: ...

@final
class StateRequirements:
    required: list[StateSpec]
    disabled: list[StateSpec]
    is_offloaded: bool
    is_mapped: bool
    def __new__(
        cls, group: _Group, defaults: _Group, dtype: str, *, force_bf16_moments: bool = False
    ) -> StateRequirements: ...

# Steps

@final
class AddResult:
    ADDED: ClassVar[AddResult]
    NEEDS_GRAD_COPY: ClassVar[AddResult]
    NEEDS_STATE_CONVERSION: ClassVar[AddResult]
    INVALID_WEIGHT: ClassVar[AddResult]
    GRAD_SHAPE_MISMATCH: ClassVar[AddResult]
    GRAD_DEVICE_MISMATCH: ClassVar[AddResult]
    INVALID_COPY: ClassVar[AddResult]
    COPY_SHAPE_MISMATCH: ClassVar[AddResult]
    COPY_STRIDE_MISMATCH: ClassVar[AddResult]
    COPY_DEVICE_MISMATCH: ClassVar[AddResult]

@final
class ScanCache:
    def __new__(cls) -> ScanCache: ...

@final
class TensorList:
    param_count: int
    device_lrs: dict[int, Tensor]
    written_tensors: list[Tensor]
    is_empty: bool
    shardings: list[tuple[Any, tuple[Any, ...]]]
    def __new__(
        cls,
        param_groups: list[_Group],
        defaults: _Group,
        *,
        dtensor_class: type | None,
        use_inspector: bool,
        needs_norm: bool,
        norm_only: bool,
    ) -> TensorList: ...
    def scan_groups(
        self, state: Mapping[Tensor, Any], cache: ScanCache, *, fast_path: bool = True
    ) -> list[_ParamGrad]: ...
    def scan_gradients(
        self, state: Mapping[Tensor, Any], gradients: list[_ParamGrad], *, fast_path: bool = True
    ) -> list[_ParamGrad]: ...
    def try_add(
        self,
        position: _Position,
        param: Tensor,
        *,
        weight: Tensor | ForeignTensor,
        grad: Tensor | ForeignTensor,
        copy: Tensor | ForeignTensor | None,
        entry: dict[str, Any],
        force_bf16_moments: bool,
    ) -> AddResult: ...
    def try_add_to_norm(
        self, position: _Position, param: Tensor, values: Tensor | ForeignTensor
    ) -> bool: ...
    def get_flat_index(self, position: _Position) -> int: ...
    def describe_param(self, flat_index: int) -> str: ...
    def finalize_device_groups(self) -> list[DeviceGroup]: ...

@final
class Stepper:
    def __new__(cls, device: Device) -> Stepper: ...
    @staticmethod
    def with_transfers(host: Device, foreign_index: int, transfers: object) -> Stepper: ...
    def poll_status(self) -> tuple[int, int, list[int]] | None: ...
    def check_not_poisoned(self) -> None: ...
    def poison(self) -> None: ...
    def clear_poison(self) -> None: ...

@final
class PendingStep:
    def apply(self) -> None: ...
    def __enter__(self) -> PendingStep: ...
    def __exit__(self, *_exception: object) -> None: ...

def begin(
    batch: TensorList, inputs: Sequence[object], options: tuple[Any, ...], thread_count: int
) -> PendingStep: ...
def get_unscale_factor(loss_scale: float) -> float: ...

@final
class AccumulationBatch:
    device_group: DeviceGroup | None
    def __new__(cls, *, use_inspector: bool) -> AccumulationBatch: ...
    def try_add(
        self, grad: Tensor | ForeignTensor, accumulator: Tensor, *, overwrite: bool
    ) -> bool: ...
    def run(self, stepper: Stepper, thread_count: int) -> None: ...
