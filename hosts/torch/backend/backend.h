// The c10d::Backend. A method that only some releases of PyTorch have does not say `override`.
#pragma once

#include "meeting.h"
#include "reduction.h"
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/version.h>

namespace lmngr
{

using Handle = c10::intrusive_ptr<c10d::Work>;
using Store = c10::intrusive_ptr<c10d::Store>;
using TensorLists = std::vector<Tensors>;
using std::chrono::milliseconds;

// In Gloo's place a backend has the type GLOO. DDP's logger casts such a backend to Gloo's class without a check, and
// reads the count of threads from the options to which one of its first fields points. PyTorch ships no header that
// gives those offsets. So each word that could be that pointer leads to words that all hold lmngr's count: the progress
// thread and the group's own.
class InGloosPlace : public c10d::Backend
{
  protected:
    InGloosPlace(int rank, int size) : c10d::Backend(rank, size)
    {
        static const std::vector<int> threads(1024, 2);
        for (const int *volatile &field : fields_)
            field = threads.data();
    }

  private:
    const int *volatile fields_[32];
};

class Backend : public InGloosPlace
{
  public:
    // It takes the group over. `name` is the backend that the program asked for.
    Backend(lmtorch_group *group, int rank, int size, std::string name)
        : InGloosPlace(rank, size), name_(std::move(name)),
          options_(c10::make_intrusive<Options>(name_, milliseconds(lmtorch_group_timeout(group)))), group_(group)
    {
        init();
    }

    Backend(c10d::Store &store, int rank, int size, milliseconds timeout, std::string name)
        : Backend(Meeting::create_group(store, rank, size, timeout), rank, size, std::move(name))
    {
    }

    ~Backend() override
    {
        Backend::shutdown();
        lmtorch_group_release(group_);
    }

    lmtorch_group *group() const
    {
        return group_;
    }

    // In collectives.cpp.
    Handle allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
    Handle allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
    Handle allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &opts) override;
    Handle reduce(Tensors &tensors, const c10d::ReduceOptions &opts) override;
    Handle reduce_scatter(Tensors &outputs, TensorLists &inputs, const c10d::ReduceScatterOptions &opts) override;
    Handle reduce_scatter_single_coalesced(Tensors &outputs, Tensors &inputs, const c10d::ReduceScatterOptions &opts);
    Handle barrier(const c10d::BarrierOptions &opts) override;
    Handle broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts) override;
    Handle allgather(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts) override;
    Handle allgather_coalesced(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts) override;
    Handle all_gather_single_coalesced(Tensors &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts);
    Handle gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &opts) override;
    Handle scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &opts) override;
    Handle alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts) override;
    Handle all_to_all_single(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                             std::vector<int64_t> &input_rows, const c10d::AllToAllOptions &opts);
    Handle send(Tensors &tensors, int peer, int tag) override;
    Handle recv(Tensors &tensors, int peer, int tag) override;
    Handle recvAnysource(Tensors &tensors, int tag) override;
    void sum_and_wait(const at::Tensor &tensor);

    Handle all_gather_single(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &opts)
    {
        Tensors outputs = {output}, inputs = {input};
        return all_gather_single_coalesced(outputs, inputs, opts);
    }

    Handle reduce_scatter_single(at::Tensor &output, at::Tensor &input, const c10d::ReduceScatterOptions &opts)
    {
        Tensors outputs = {output}, inputs = {input};
        return reduce_scatter_single_coalesced(outputs, inputs, opts);
    }

    // The names under which releases up to 2.13 call them.
    Handle _allgather_base(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &opts)
    {
        return all_gather_single(output, input, opts);
    }

    Handle allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts)
    {
        return all_gather_single_coalesced(outputs, inputs, opts);
    }

    Handle _reduce_scatter_base(at::Tensor &output, at::Tensor &input, const c10d::ReduceScatterOptions &opts)
    {
        return reduce_scatter_single(output, input, opts);
    }

    Handle reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs, const c10d::ReduceScatterOptions &opts)
    {
        return reduce_scatter_single_coalesced(outputs, inputs, opts);
    }

    Handle alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                         std::vector<int64_t> &input_rows, const c10d::AllToAllOptions &opts)
    {
        return all_to_all_single(output, input, output_rows, input_rows, opts);
    }

    void monitoredBarrier(const c10d::BarrierOptions &opts, bool names_all) override
    {
        check(lmtorch_monitored_barrier(group_, opts.timeout.count(), names_all));
    }

    // ---- The group ----

    const std::string getBackendName() const override
    {
        return name_;
    }

    c10::intrusive_ptr<Options> getBackendOptions()
    {
        return options_;
    }

    void setTimeout(milliseconds timeout)
    {
        options_->timeout = timeout;
        lmtorch_group_set_timeout(group_, timeout.count());
    }

    void setSequenceNumberForGroup()
    {
    }

    uint64_t getSequenceNumberForGroup() override
    {
        return sequence_;
    }

    void enableCollectivesTiming() override
    {
    }

    // Earlier releases would ask for NCCL's way of splitting.
    bool supportsSplitting() const override
    {
        return TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9;
    }

    c10::intrusive_ptr<c10d::Backend> split(const Store &store, const std::vector<int> &ranks,
                                            const c10::intrusive_ptr<Options> &opts)
    {
        auto own = std::find(ranks.begin(), ranks.end(), rank_);
        return own == ranks.end() ? nullptr : merge(store, opts, int(own - ranks.begin()), int(ranks.size()));
    }

    c10::intrusive_ptr<c10d::Backend> merge(const Store &store, const c10::intrusive_ptr<Options> &opts,
                                            const int &rank, const int &size)
    {
        return c10::make_intrusive<Backend>(*store, rank, size, (opts ? opts : options_)->timeout, name_);
    }

    bool supportsShrinking() const
    {
        return true;
    }

    // PyTorch itself then destroys or aborts this group, as the flags say.
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int /* flags */,
                                             const c10::intrusive_ptr<Options> &opts)
    {
        lmtorch_group *group;
        int rank, size;
        check(lmtorch_group_shrink(group_, excluded.data(), excluded.size(), &group, &rank, &size));
        if (opts)
            lmtorch_group_set_timeout(group, opts->timeout.count());
        return c10::make_intrusive<Backend>(group, rank, size, name_);
    }

    void abort() override
    {
        lmtorch_group_abort(group_, "its process group was aborted");
    }

    // Under `finally` after an exception, the other ranks may never join what is in flight.
    void shutdown() override
    {
        bool drains = !is_handling_exception();
        WithoutGil unlocked;
        lmtorch_group_close(group_, drains);
    }

  private:
    // PyTorch 2.7 does not say of most calls whether their caller waits at once.
    template <typename Opts> static auto blocks(const Opts &opts, int) -> decltype(!opts.asyncOp)
    {
        return !opts.asyncOp;
    }

    template <typename Opts> static bool blocks(const Opts &, long)
    {
        return false;
    }

    c10::intrusive_ptr<Work> begin(c10d::OpType type, const char *title, const Tensors &inputs, const Tensors &outputs)
    {
        uint64_t sequence = sequence_.fetch_add(1, std::memory_order_relaxed) + 1;
        auto work = at::hasCallbacks()
                        ? c10::make_intrusive<Work>(rank_, type, sequence, (name_ + ":" + title).c_str(), inputs)
                        : c10::make_intrusive<Work>(rank_, type, sequence, nullptr, std::nullopt);
        work->outputs = outputs;
        return work;
    }

    template <typename Opts>
    Handle start(c10::intrusive_ptr<Work> work, c10::ArrayRef<lmcoll_args> args, const Opts &opts)
    {
        check(lmtorch_collectives(group_, work->launch(), args.data(), args.size(), opts.timeout.count(),
                                  blocks(opts, 0)));
        return work;
    }

    Handle gather_flat(const TensorLists &copies, Tensors &inputs, const c10d::AllgatherOptions &opts);
    Handle receive(c10d::OpType type, const char *title, Tensors &tensors, int peer, int tag);

    const std::string name_;
    const c10::intrusive_ptr<Options> options_;
    lmtorch_group *const group_;
    std::atomic<uint64_t> sequence_{0};
};

} // namespace lmngr
