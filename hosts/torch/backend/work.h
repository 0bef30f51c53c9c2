// The handle that a call returns. It holds the call's tensors, and itself until the call is retired.
#pragma once

#include "operands.h"
#include <list>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace lmngr
{

class Work : public c10d::Work
{
  public:
    using Future = c10::ivalue::Future;

    // `title` and `inputs` are for the profiler.
    Work(int rank, c10d::OpType type, uint64_t sequence, const char *title, const std::optional<Tensors> &inputs)
        : c10d::Work(rank, type, title, inputs), sequence_(sequence)
    {
        call_.work = this;
        call_.deliver = [](lmtorch_call *call) { static_cast<Call *>(call)->work->deliver(); };
        call_.retire = [](lmtorch_call *call) { static_cast<Call *>(call)->work->retire(); };
    }

    ~Work() override
    {
        lmtorch_call_free(&call_);
    }

    Operands operands;
    Tensors outputs;
    // Runs once the data has arrived, before the outputs are copied back.
    std::function<void()> conclude;

    // The arrays must last as long as the call.
    const Operands::Blocks &keep(Operands::Blocks blocks)
    {
        return blocks_.emplace_back(std::move(blocks));
    }

    // The result must be started at once.
    lmtorch_call *launch()
    {
        c10::raw::intrusive_ptr::incref(this);
        return &call_;
    }

    bool wait(std::chrono::milliseconds timeout = kNoTimeout) override
    {
        lmngr_status status;
        {
            WithoutGil unlocked;
            status = lmtorch_wait(&call_, timeout > kNoTimeout ? timeout.count() : int64_t{LMTORCH_NO_TIMEOUT});
            // DDP reads the future's value once the work has been waited for.
            if (c10::intrusive_ptr<Future> future = status == LMNGR_OK ? lagging_future() : nullptr)
                future->wait();
        }
        check(status);
        if (failure_)
            std::rethrow_exception(failure_);
        return true;
    }

    bool isCompleted() override
    {
        return lmtorch_test(&call_) && !lagging_future();
    }

    int sourceRank() const override
    {
        return call_.source;
    }

    Tensors result() override
    {
        wait();
        return outputs;
    }

    uint64_t getSequencenumber() const override
    {
        return sequence_;
    }

    c10::intrusive_ptr<Future> getFuture() override
    {
        c10::intrusive_ptr<Future> future = find_future(future_, c10::ListType::ofTensors());
        if (!lmtorch_retire_on_thread(&call_)) {
            // A callback that waits for this future would be waiting for its own thread.
            WithoutGil unlocked;
            while (!lmtorch_test(&call_))
                lmtorch_wait(&call_, LMTORCH_NO_TIMEOUT);
            complete_futures();
        } else if (torch::autograd::get_current_graph_task_id() >= 0 && !PyGILState_Check()) {
            wait_after_backward_pass();
        }
        return future;
    }

    // The flight recorder learns through this that the call has ended.
    c10::intrusive_ptr<Future> getFutureResult() override
    {
        return find_future(result_future_, c10::AnyEnumType::get());
    }

    // Only some releases of PyTorch have it, so it cannot say `override`.
    bool hasFutureResult() const
    {
        return true;
    }

  private:
    struct Call : lmtorch_call {
        Work *work;
    };

    void deliver()
    {
        try {
            if (call_.status != LMNGR_OK)
                throw std::runtime_error(call_.error ? call_.error : "memory has run out");
            if (conclude)
                conclude();
            operands.copy_back();
        } catch (...) {
            failure_ = std::current_exception();
        }
        finish(failure_);
    }

    void retire()
    {
        complete_futures();
        c10::raw::intrusive_ptr::decref(this);
    }

    c10::intrusive_ptr<Future> find_future(c10::intrusive_ptr<Future> &future, c10::TypePtr type)
    {
        std::lock_guard<std::mutex> lock(mutex_);
        if (!future) {
            future = c10::make_intrusive<Future>(std::move(type));
            // A new future has no callbacks, so this runs nothing under the lock.
            if (completed_)
                complete(future);
        }
        return future;
    }

    void complete_futures()
    {
        std::unique_lock<std::mutex> lock(mutex_);
        if (std::exchange(has_completed_futures_, true))
            return;
        c10::intrusive_ptr<Future> futures[] = {result_future_, future_};
        lock.unlock();
        for (const c10::intrusive_ptr<Future> &future : futures)
            if (future && !future->completed())
                complete(future);
    }

    // The future of a call that is done, if the group's thread has yet to complete it.
    c10::intrusive_ptr<Future> lagging_future()
    {
        std::unique_lock<std::mutex> lock(mutex_);
        c10::intrusive_ptr<Future> future = future_;
        lock.unlock();
        if (future && !future->completed() && !lmtorch_retire_on_thread(&call_))
            complete_futures();
        return future && !future->completed() ? future : nullptr;
    }

    void complete(const c10::intrusive_ptr<Future> &future)
    {
        using c10d::WorkResult;
        WorkResult failed = call_.status == LMNGR_ERR_TIMEOUT ? WorkResult::TIMEOUT : WorkResult::COMM_ERROR;
        if (future->elementType()->kind() == c10::AnyEnumType::Kind)
            future->markCompleted(c10::IValue(static_cast<uint8_t>(failure_ ? failed : WorkResult::SUCCESS)));
        else if (failure_)
            future->setError(failure_);
        else
            future->markCompleted(c10::IValue(outputs));
    }

    // DDP's own C++, which alone asks without the GIL, will sleep on the future when the pass ends. Waiting first
    // moves the data on that thread, and hears Ctrl-C.
    void wait_after_backward_pass()
    {
        auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
        torch::autograd::Engine::get_default_engine().queue_callback([self] { self->wait(); });
    }

    Call call_{};
    const uint64_t sequence_;
    std::list<Operands::Blocks> blocks_;
    std::exception_ptr failure_;
    // mutex_ guards these.
    c10::intrusive_ptr<Future> future_, result_future_;
    bool has_completed_futures_ = false;
};

} // namespace lmngr
