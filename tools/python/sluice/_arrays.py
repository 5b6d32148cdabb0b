"""PyTorch's and NumPy's arrays to and from the engine, without copies.

A small step takes 10 µs, so structures are packed and unpacked whole, where field by field would be slow.
"""

import array
import ctypes
import functools
import math
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ._library import InvalidError, functions

Array: TypeAlias = Any
"""A torch.Tensor, a numpy.ndarray, or anything else that has __dlpack__ or that NumPy can convert."""

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# By DLPack's code and bits.
_TYPES = {
    (code, 8 * np.dtype(name).itemsize): np.dtype(name)
    for code, names in {0: ["i4", "i8"], 1: ["u1"], 2: ["f2", "f4", "f8"], 4: [_BFLOAT16], 6: ["?"]}.items()
    for name in names
}
_DL_TENSOR = struct.Struct("P8xiBB2xP")  # Its data, rank, code, bits and sizes.


class _Item(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("tensor", ctypes.POINTER(ctypes.c_char * _DL_TENSOR.size)))


class _List(ctypes.Structure):
    _fields_ = (("count", ctypes.c_size_t), ("items", ctypes.POINTER(_Item)))


def is_torch(value: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _capsule_of(value: Array) -> tuple[object, bytes]:
    if is_torch(value):
        torch = sys.modules["torch"]
        if value.is_cuda:
            torch.cuda.current_stream(value.device).synchronize()
        return torch.utils.dlpack.to_dlpack(
            value.contiguous()
        ), b"dltensor"  # Its __dlpack__ is ten times slower.
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        value = np.asarray(value, order="C")
    capsule = value.__dlpack__(max_version=(1, 0))
    return capsule, _name_of(capsule)


@functools.cache
def _text(name: str) -> object:
    return ctypes.create_string_buffer(name.encode())


class Lent:
    """A sluice_tensors, and then its items. Only an array that is not dense and row-major is copied."""

    __slots__ = ("_as_parameter_", "kept", "words")

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.kept: list[object] = []
        words = [len(arrays), 0]
        for name, value in arrays.items():
            try:
                capsule, kind = _capsule_of(value)
            except (BufferError, RuntimeError, ValueError) as error:
                raise InvalidError(f'"{name}" must be an array of numbers: {error}') from error
            text: Any = _text(name)
            self.kept += capsule, text
            words += ctypes.addressof(text), _pointer_in(capsule, kind) + _TENSOR_OFFSETS[kind]
        self.words = array.array("Q", words)
        self._as_parameter_ = self.words.buffer_info()[0]
        self.words[1] = self._as_parameter_ + 16


class Given(ctypes.c_void_p):
    """Tensors that the engine gave. They last while any of their arrays does."""

    def __del__(self, engine: Callable[[], dict[str, Any]] = functions) -> None:
        engine()["tensors_free"](self)  # At exit, the module's own names may be gone.

    def arrays(self, for_torch: bool) -> dict[str, Array]:
        listed = _List.from_address(self.value or 0)
        arrays = {}
        for item in listed.items[: listed.count]:
            data, rank, code, bits, sizes = _DL_TENSOR.unpack(item.tensor.contents)
            shape = (ctypes.c_int64 * rank).from_address(sizes)[:] if rank else ()
            memory: Any = (ctypes.c_char * (math.prod(shape) * bits // 8)).from_address(data or sizes)
            memory.owner = self
            value = np.ndarray(shape, _TYPES[code, bits], memory)
            arrays[item.name.decode()] = _as_torch(value) if for_torch else value
        return arrays


def _as_torch(value: Array) -> Array:
    torch = sys.modules["torch"]
    if value.dtype is _BFLOAT16:
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
