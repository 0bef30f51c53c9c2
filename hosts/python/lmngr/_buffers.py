"""Memory that the buffer protocol cannot describe: PyTorch's tensors, and some of NumPy's types."""
from __future__ import annotations

import importlib
import sys
from typing import Any

from .errors import ArgumentError

# What keeps the memory alive, its address and length, the type's name, whether it is read-only, and whether row-major.
Description = tuple[object, int, int, "str | None", bool, bool]


def refuse_objects(array: Any) -> None:
    while hasattr(array, "dtype"):
        if getattr(array.dtype, "hasobject", False):
            raise ArgumentError("a buffer holds Python objects, which other processes cannot read; pickle them")
        array = getattr(array, "base", None)


def _describe_array(array: Any) -> Description:
    refuse_objects(array)
    if not array.flags.forc:
        raise ArgumentError("a buffer is not contiguous; pass a copy that is")
    return array, array.ctypes.data, array.nbytes, array.dtype.name, not array.flags.writeable, array.flags.c_contiguous


def _is_dense(tensor: Any) -> bool:
    """Whether some order of its dimensions is contiguous."""
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def _describe_tensor(torch: Any, tensor: Any) -> Description:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentError(f"a tensor is on {tensor.device}, with layout {tensor.layout} and type {tensor.dtype}; "
                            "pass a plain dense one on the CPU")
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError("a tensor's memory does not hold its values; call resolve_conj() and resolve_neg() first")
    is_row_major = tensor.is_contiguous()
    if not is_row_major and not _is_dense(tensor):
        raise ArgumentError("a tensor is not contiguous; pass a copy that is")
    storage, length = tensor.untyped_storage(), tensor.numel() * tensor.element_size()
    if length and tensor.storage_offset() * tensor.element_size() + length > storage.nbytes():
        raise ArgumentError("a tensor's storage has been freed or shrunk; pass one that has its memory")
    # The storage, since the tensor can be given another.
    return storage, tensor.data_ptr(), length, str(tensor.dtype).removeprefix("torch."), False, is_row_major


def describe(value: object) -> Description:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return _describe_tensor(torch, value)
    if numpy and isinstance(value, numpy.ndarray):
        return _describe_array(value)
    raise TypeError("a buffer is an array, a tensor, an object with the buffer protocol or a tuple (owner, address, "
                    f"length), not {type(value).__name__}")


def as_tensor(memory: Any, dtype: Any, shape: Any) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.frombuffer(memoryview(memory), dtype=dtype or torch.uint8)
    return tensor if shape is None else tensor.view(shape)
