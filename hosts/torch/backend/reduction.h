// PyTorch's types and operations in lmcoll's terms.
#pragma once

#include "work.h"
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace lmngr
{

using c10d::ReduceOp;

inline lmcoll_args args_for(lmcoll_collective collective, const void *send, void *recv, size_t count, int64_t root = 0)
{
    lmcoll_args args = {};
    args.struct_size = sizeof args;
    args.collective = collective;
    args.root = root == int(root) ? int(root) : -1;
    args.send = send;
    args.recv = recv;
    args.count = count;
    return args;
}

inline lmcoll_type type_of(const at::Tensor &tensor)
{
    // clang-format off
    switch (tensor.scalar_type()) {
    case at::kFloat: return LMCOLL_FLOAT;
    case at::kBFloat16: return LMCOLL_BFLOAT16;
    case at::kHalf: return LMCOLL_FLOAT16;
    case at::kDouble: return LMCOLL_DOUBLE;
    case at::kComplexFloat: return LMCOLL_COMPLEX_FLOAT;
    case at::kComplexDouble: return LMCOLL_COMPLEX_DOUBLE;
    case at::kBool: case at::kByte: return LMCOLL_UINT8;
    case at::kChar: return LMCOLL_INT8;
    case at::kShort: return LMCOLL_INT16;
    case at::kInt: return LMCOLL_INT32;
    case at::kLong: return LMCOLL_INT64;
    case at::kUInt16: return LMCOLL_UINT16;
    case at::kUInt32: return LMCOLL_UINT32;
    case at::kUInt64: return LMCOLL_UINT64;
    default: refuse("lmngr cannot reduce ", tensor.scalar_type(), "; convert the tensor to torch.float32");
    }
    // clang-format on
}

inline lmcoll_op op_of(ReduceOp::RedOpType op, const at::Tensor &tensor)
{
    lmcoll_op sum = tensor.scalar_type() == at::kBool ? LMCOLL_LOR : LMCOLL_SUM;
    // clang-format off
    switch (op) {
    case ReduceOp::SUM: return sum;
    case ReduceOp::AVG: return at::isIntegralType(tensor.scalar_type(), true) ? sum : LMCOLL_AVG;
    case ReduceOp::PRODUCT: return LMCOLL_PROD;
    case ReduceOp::MIN: return LMCOLL_MIN;
    case ReduceOp::MAX: return LMCOLL_MAX;
    case ReduceOp::BAND: return LMCOLL_BAND;
    case ReduceOp::BOR: return LMCOLL_BOR;
    case ReduceOp::BXOR: return LMCOLL_BXOR;
    default: refuse("lmngr has no ReduceOp.PREMUL_SUM; scale the tensor and use ReduceOp.SUM");
    }
    // clang-format on
}

// For an average of integers, which is rounded towards zero.
inline void divide_later(Work &work, at::Tensor sum, int64_t divisor)
{
    if (sum.scalar_type() == at::kBool)
        return;
    if (!at::isSignedType(sum.scalar_type()) && sum.scalar_type() != at::kByte)
        refuse("PyTorch cannot divide ", sum.scalar_type(), "; convert the tensor to torch.int64 for ReduceOp.AVG");
    work.conclude = [earlier = std::move(work.conclude), sum = std::move(sum), divisor] {
        PlainDispatch plain;
        if (earlier)
            earlier();
        sum.copy_(sum.to(at::kLong).div(divisor, "trunc"));
    };
}

// Makes `args` a reduction of the elements of `result`, which is an operand that this rank receives, or is like it.
inline lmcoll_args reducing(lmcoll_args args, Work &work, const at::Tensor &result, ReduceOp::RedOpType op, int size)
{
    args.type = type_of(result);
    args.op = op_of(op, result);
    if (op == ReduceOp::AVG && args.op != LMCOLL_AVG && args.recv)
        divide_later(work, result, size);
    return args;
}

// For a rank that gives several tensors to one all_reduce.
inline void fold_locally(const at::Tensor &sum, const at::Tensor &operand, ReduceOp::RedOpType op)
{
    PlainDispatch plain;
    // clang-format off
    switch (op) {
    case ReduceOp::PRODUCT: sum.mul_(operand); break;
    case ReduceOp::MIN: sum.clamp_max_(operand); break;
    case ReduceOp::MAX: sum.clamp_min_(operand); break;
    case ReduceOp::BAND: sum.bitwise_and_(operand); break;
    case ReduceOp::BOR: sum.bitwise_or_(operand); break;
    case ReduceOp::BXOR: sum.bitwise_xor_(operand); break;
    default: sum.add_(operand);
    }
    // clang-format on
}

} // namespace lmngr
