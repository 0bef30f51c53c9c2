"""Presents tensors to a team as addresses, through a contiguous copy where one is needed."""
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ArgumentError

Memory = tuple[Tensor, int, int]
#: Outputs that were received elsewhere, each with the contiguous tensor to be copied to it.
Staged = list[tuple[Tensor, Tensor]]

_DTYPES = {getattr(torch, name): name
           for name in ("float32 float64 float16 bfloat16 complex64 complex128 bool "
                        "int8 int16 int32 int64 uint8 uint16 uint32 uint64").split()}

_OPS = {int(getattr(dist.ReduceOp, kind)): name
        for kind, name in {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max",
                           "BAND": "band", "BOR": "bor", "BXOR": "bxor"}.items()}


def op_name(options: Any) -> str:
    kind = options.reduceOp.op
    try:
        return _OPS[int(kind)]
    except KeyError:
        raise ArgumentError(f"lmngr has no ReduceOp.{kind.name}; scale the tensor and use ReduceOp.SUM") from None


def dtype_name(tensor: Tensor) -> str:
    try:
        return _DTYPES[tensor.dtype]
    except KeyError:
        raise ArgumentError(f"lmngr cannot reduce {tensor.dtype}; convert the tensor to torch.float32") from None


def dense(tensor: Tensor) -> Tensor:
    """Refuses what is not plain host memory, and waits for the result of a functional collective."""
    if not tensor.is_cpu:
        raise ArgumentError(f"lmngr runs on CPU tensors, and this one is on {tensor.device}; move it with .cpu(), or "
                            'give it a group of its own, such as new_group(backend="nccl")')
    if tensor.layout is not torch.strided:
        raise ArgumentError(f"lmngr runs on dense tensors, and this one is {tensor.layout}; convert it with "
                            '.to_dense(), or give it a group of its own with new_group(backend="gloo")')
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor
    if hasattr(tensor, "trigger_wait"):
        return dense(tensor.trigger_wait())
    raise ArgumentError(f"a {type(tensor).__name__} has no memory of its own to communicate; pass the tensor that it "
                        "wraps, such as a DTensor's .to_local()")


def memory(tensor: Tensor, staged: Staged | None = None) -> Memory:
    """Pass `staged` for a tensor that is written."""
    tensor = dense(tensor)
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        original, tensor = tensor, tensor.detach().clone(memory_format=torch.contiguous_format)
        if staged is not None:
            staged.append((original, tensor))
    return tensor, tensor.data_ptr(), tensor.nbytes


def memories(tensors: Sequence[Tensor], staged: Staged | None = None) -> list[Memory]:
    return [memory(tensor, staged) for tensor in tensors]


def split_rows(tensor: Tensor, rows: Sequence[int], ranks: int, staged: Staged | None = None) -> list[Memory]:
    """Cuts a tensor along its first dimension, evenly if `rows` is empty."""
    total = tensor.size(0) if tensor.dim() else 1
    rows = rows or [total // ranks] * ranks
    if len(rows) != ranks or sum(rows) != total or min(rows) < 0:
        raise ArgumentError(f"a tensor of {total} rows cannot be split as {list(rows)} among {ranks} ranks; give a "
                            "size for each rank, and make them add up")
    owner, address, length = memory(tensor, staged)
    pieces = []
    for count in rows:
        size = length // total * count if count else 0
        pieces.append((owner, address, size))
        address += size
    return pieces


def require_alike(model: Tensor, tensors: Sequence[Tensor], *, in_size: bool = False) -> None:
    for tensor in tensors:
        if tensor.dtype != model.dtype or (in_size and tensor.numel() != model.numel()):
            raise ArgumentError(f"one tensor has {tensor.numel()} of {tensor.dtype} and another {model.numel()} of "
                                f"{model.dtype}; give them the same {'size and ' * in_size}dtype")


def pairs(inputs: Sequence[Tensor], outputs: Sequence[Tensor], staged: Staged) -> list[tuple[Memory, Memory]]:
    if len(inputs) != len(outputs):
        raise ArgumentError(f"there are {len(inputs)} inputs and {len(outputs)} outputs; give an output for each input")
    for tensor, output in zip(inputs, outputs):
        require_alike(tensor, [output])
    return list(zip(memories(inputs), memories(outputs, staged)))


def copy_back(staged: Staged) -> None:
    # Like a write through the address, this is unseen by autograd and allowed on an inference tensor.
    with torch.inference_mode():
        for original, copy in staged:
            original.data.copy_(copy)
