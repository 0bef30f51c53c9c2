// Presents one call's tensors as plain host memory, through copies where they need them.
#pragma once

#include "python.h"
#include <ATen/ATen.h>
#include <algorithm>

namespace lmngr
{

using Tensors = std::vector<at::Tensor>;

// Like a write through an address, the backend's own operations are unseen by autograd, by Python's modes and by
// function transforms, and are allowed on inference tensors.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
    PlainDispatch()
        : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set)
    {
    }
};

inline void require_dense(const at::Tensor &tensor)
{
    if (tensor.layout() != at::kStrided)
        refuse("only all_reduce takes a tensor of the layout ", tensor.layout(), "; convert it with .to_dense()");
}

inline void require_alike(const at::Tensor &model, const at::Tensor &tensor, int64_t numel)
{
    if (tensor.scalar_type() != model.scalar_type())
        refuse("invalid tensor type: one is ", tensor.scalar_type(), " and another ", model.scalar_type(),
               "; give them the same dtype");
    if (tensor.numel() != numel)
        refuse("invalid tensor size: one has ", tensor.numel(), " elements where ", numel, " are needed");
}

// The tensors' elements one after another, in new host memory.
inline at::Tensor pack(at::TensorList tensors)
{
    PlainDispatch plain;
    int64_t numel = 0;
    for (const at::Tensor &tensor : tensors) {
        require_dense(tensor);
        require_alike(tensors[0], tensor, tensor.numel());
        numel += tensor.numel();
    }
    at::Tensor flat = at::empty({numel}, at::dtype(tensors[0].scalar_type()));
    numel = 0;
    for (const at::Tensor &tensor : tensors) {
        flat.narrow(0, numel, tensor.numel()).view(tensor.sizes()).copy_(tensor);
        numel += tensor.numel();
    }
    return flat;
}

class Operands
{
  public:
    // A buffer with a block of bytes for each rank.
    struct Blocks {
        char *base = nullptr;
        std::vector<size_t> counts;
        std::vector<ptrdiff_t> displs;
    };

    // Both give the operand's index. An output starts with its tensor's values.
    size_t read(const at::Tensor &tensor)
    {
        return add(tensor, false);
    }

    size_t write(const at::Tensor &tensor)
    {
        return add(tensor, true);
    }

    // The index of the first.
    size_t add_all(const Tensors &tensors, bool is_written)
    {
        for (const at::Tensor &tensor : tensors)
            add(tensor, is_written);
        return list_.size() - tensors.size();
    }

    // Call it before taking addresses. If an output overlaps another operand, all outputs go through copies, so every
    // input is read before any output is written.
    void separate()
    {
        if (!has_overlap())
            return;
        for (Operand &operand : list_)
            if (operand.is_written && !operand.is_copy)
                stage(operand);
    }

    const at::Tensor &tensor(size_t index) const
    {
        return list_[index].tensor;
    }

    char *address(size_t index) const
    {
        return static_cast<char *>(list_[index].tensor.data_ptr());
    }

    Blocks blocks(size_t first, size_t count) const
    {
        Blocks blocks;
        for (size_t i = first; i < first + count; i++)
            if (tensor(i).numel() > 0 && (!blocks.base || address(i) < blocks.base))
                blocks.base = address(i);
        for (size_t i = first; i < first + count; i++) {
            blocks.counts.push_back(tensor(i).nbytes());
            blocks.displs.push_back(tensor(i).numel() > 0 ? address(i) - blocks.base : 0);
        }
        return blocks;
    }

    // Has copy_back() fill the tensors from the elements of `flat`, starting at `offset`. Gives the offset after them.
    int64_t unpack_later(at::TensorList tensors, const at::Tensor &flat, int64_t offset = 0)
    {
        PlainDispatch plain;
        for (const at::Tensor &tensor : tensors) {
            require_dense(tensor);
            copies_.emplace_back(tensor, flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
            offset += tensor.numel();
        }
        return offset;
    }

    void copy_back() const
    {
        for (auto [to, from] : copies_) {
            PlainDispatch plain;
            // The elements of an expanded tensor share their memory, which copy_() refuses.
            for (int64_t dim = 0; dim < to.dim(); dim++) {
                if (to.stride(dim) == 0 && to.size(dim) > 1) {
                    to = to.narrow(dim, 0, 1);
                    from = from.narrow(dim, 0, 1);
                }
            }
            to.copy_(from);
        }
    }

  private:
    struct Operand {
        at::Tensor tensor;
        bool is_written, is_copy;
    };

    size_t add(const at::Tensor &tensor, bool is_written)
    {
        require_dense(tensor);
        list_.push_back({tensor, is_written, false});
        if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg() ||
            tensor._is_zerotensor())
            stage(list_.back());
        return list_.size() - 1;
    }

    void stage(Operand &operand)
    {
        at::Tensor copy = pack(operand.tensor);
        if (operand.is_written)
            unpack_later(operand.tensor, copy);
        operand.tensor = std::move(copy);
        operand.is_copy = true;
    }

    bool has_overlap() const
    {
        c10::SmallVector<size_t, 4> order;
        for (size_t i = 0; i < list_.size(); i++)
            if (tensor(i).numel() > 0)
                order.push_back(i);
        std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return address(a) < address(b); });
        const char *end_of_any = nullptr, *end_of_written = nullptr;
        for (size_t i : order) {
            if (address(i) < (list_[i].is_written ? end_of_any : end_of_written))
                return true;
            const char *end = address(i) + tensor(i).nbytes();
            end_of_any = std::max(end_of_any, end);
            end_of_written = list_[i].is_written ? end : end_of_written;
        }
        return false;
    }

    c10::SmallVector<Operand, 2> list_;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies_; // to, from
};

} // namespace lmngr
