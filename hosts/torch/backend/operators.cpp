// torch.ops.lmngr: the all_reduce_ operator, and the private ones through which the package reaches the backend.
#include "backend.h"
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/library.h>

namespace lmngr
{

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

static c10::intrusive_ptr<Backend> find_backend(const Group &group)
{
    return c10::dynamic_intrusive_pointer_cast<Backend>(group->getBackend(at::kCPU));
}

static c10::intrusive_ptr<Backend> require_backend(const Group &group)
{
    c10::intrusive_ptr<Backend> backend = find_backend(group);
    if (!backend)
        refuse("the group's CPU backend is not lmngr");
    return backend;
}

static void all_reduce_(at::Tensor &tensor, const std::string &group_name)
{
    Group group = c10d::resolve_process_group(group_name);
    if (c10::intrusive_ptr<Backend> backend = tensor.is_cpu() ? find_backend(group) : nullptr) {
        backend->sum_and_wait(tensor);
    } else {
        Tensors tensors = {tensor};
        lmtorch_count_forwarded();
        group->allreduce(tensors)->wait();
    }
}

// PyTorch 2.7 has no getStore().
struct StoreOf : c10d::ProcessGroup {
    static c10d::Store &get(const Group &group)
    {
        return *((*group).*(&StoreOf::store_));
    }
};

// Makes the CPU backend of a group that has none.
static void attach(const Group &group, std::string name, int64_t timeout_ms)
{
    auto backend = c10::make_intrusive<Backend>(StoreOf::get(group), group->getRank(), group->getSize(),
                                                milliseconds(timeout_ms), std::move(name));
    group->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, std::move(backend));
}

static std::tuple<int64_t, int64_t, std::string, std::string, std::vector<int64_t>> describe(const Group &group)
{
    static std::mutex querying; // A team's strings last until its next query.
    c10::intrusive_ptr<Backend> backend = require_backend(group);
    lmcoll_team_info info = {};
    info.struct_size = sizeof info;
    std::lock_guard<std::mutex> lock(querying);
    check(lmtorch_group_query(backend->group(), &info));
    return {info.nodes, info.levels, info.transports, info.notes,
            std::vector<int64_t>(info.gone, info.gone + info.gone_count)};
}

static void close_all(bool drains)
{
    WithoutGil unlocked;
    lmtorch_close_all(drains);
}

} // namespace lmngr

TORCH_LIBRARY(lmngr, library)
{
    using namespace lmngr;
    library.def("all_reduce_(Tensor(a!) tensor, str group_name) -> ()", {at::Tag::pt2_compliant_tag});
    library.impl("all_reduce_", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(all_reduce_));
    library.impl("all_reduce_", c10::DispatchKey::Meta, [](at::Tensor &, const std::string &) {});
    library.impl("all_reduce_", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());

    library.def("_attach", attach);
    library.def("_serves", [](const Group &group) { return bool(find_backend(group)); });
    library.def("_describe", describe);
    library.def("_find_lost",
                [](const Group &group) { check(lmtorch_group_find_lost(require_backend(group)->group())); });
    library.def("_timeout", [](const Group &group) { return lmtorch_group_timeout(require_backend(group)->group()); });
    library.def("_set_timeout",
                [](const Group &group, int64_t ms) { require_backend(group)->setTimeout(milliseconds(ms)); });
    library.def("_handled", [] { return int64_t(lmtorch_handled()); });
    library.def("_close_all", close_all);
}
