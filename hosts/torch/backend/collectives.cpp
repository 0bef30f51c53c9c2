// torch.distributed's operations, each as one or a few of a team's.
#include "backend.h"

namespace lmngr
{

using c10d::OpType;
using Calls = c10::SmallVector<lmcoll_args, 2>;

template <typename Item> static const Item &only(const std::vector<Item> &items)
{
    if (items.size() != 1)
        refuse("this operation takes one tensor from each rank, not ", items.size(), "; make a call for each");
    return items[0];
}

static void require_some(const Tensors &tensors)
{
    if (tensors.empty())
        refuse("this operation requires non-empty tensor list");
}

static const Tensors &for_each_rank(const Tensors &tensors, int size)
{
    if (tensors.size() != size_t(size))
        refuse("a list has ", tensors.size(), " tensors; give one for each of the ", size, " ranks");
    return tensors;
}

static void require_pairs(const Tensors &outputs, const Tensors &inputs)
{
    if (outputs.size() != inputs.size())
        refuse("there are ", inputs.size(), " inputs and ", outputs.size(), " outputs; give an output for each input");
}

static lmcoll_args sending(lmcoll_args args, const Operands::Blocks &blocks)
{
    args.send = blocks.base;
    args.send_counts = blocks.counts.data();
    args.send_displs = blocks.displs.data();
    return args;
}

static lmcoll_args receiving(lmcoll_args args, const Operands::Blocks &blocks)
{
    args.recv = blocks.base;
    args.recv_counts = blocks.counts.data();
    args.recv_displs = blocks.displs.data();
    return args;
}

// Cuts a buffer into blocks of so many rows each.
static Operands::Blocks cut(char *base, size_t row_len, const std::vector<int64_t> &rows)
{
    Operands::Blocks blocks;
    blocks.base = base;
    ptrdiff_t offset = 0;
    for (int64_t count : rows) {
        blocks.displs.push_back(offset);
        blocks.counts.push_back(size_t(count) * row_len);
        offset += ptrdiff_t(blocks.counts.back());
    }
    return blocks;
}

// ---- Reductions ----

static lmcoll_args allreduce_in_place(Work &work, size_t operand, ReduceOp::RedOpType op, int size)
{
    const at::Tensor &tensor = work.operands.tensor(operand);
    return reducing(args_for(LMCOLL_ALLREDUCE, LMCOLL_IN_PLACE, work.operands.address(operand), size_t(tensor.numel())),
                    work, tensor, op, size);
}

Handle Backend::allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts)
{
    require_some(tensors);
    if (tensors[0].is_sparse())
        return allreduce_sparse(tensors, opts);
    auto work = begin(OpType::ALLREDUCE, "all_reduce", tensors, tensors);
    if (tensors.size() == 1)
        return start(work, allreduce_in_place(*work, work->operands.write(tensors[0]), opts.reduceOp, size_), opts);

    at::Tensor sum = pack(tensors[0]);
    for (size_t i = 0; i < tensors.size(); i++) {
        require_alike(sum, tensors[i], sum.numel());
        if (i > 0)
            fold_locally(sum, pack(tensors[i]), opts.reduceOp);
        work->operands.unpack_later(tensors[i], sum);
    }
    return start(work, allreduce_in_place(*work, work->operands.write(sum), opts.reduceOp, size_), opts);
}

void Backend::sum_and_wait(const at::Tensor &tensor)
{
    Tensors tensors = {tensor};
    if (tensor.is_sparse()) {
        allreduce_sparse(tensors, {})->wait();
        return;
    }
    auto work = begin(OpType::ALLREDUCE, "all_reduce", tensors, {});
    lmcoll_args args = allreduce_in_place(*work, work->operands.write(tensor), ReduceOp::SUM, size_);
    check(lmtorch_collectives(group_, work->launch(), &args, 1, LMTORCH_NO_TIMEOUT, true));
    work->wait();
}

// Each run of tensors of one type is copied into one buffer, which also keeps tensors that share memory apart.
Handle Backend::allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &opts)
{
    auto work = begin(OpType::ALLREDUCE_COALESCED, "all_reduce", tensors, tensors);
    Calls calls;
    for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
        while (end < tensors.size() && tensors[end].scalar_type() == tensors[first].scalar_type())
            end++;
        at::TensorList run(&tensors[first], end - first);
        at::Tensor flat = pack(run);
        work->operands.unpack_later(run, flat);
        calls.push_back(allreduce_in_place(*work, work->operands.write(flat), opts.reduceOp, size_));
    }
    return start(work, calls, opts);
}

// Every rank gathers all ranks' entries and adds them up. The call returns only once the ranks have told each other
// how many entries they have.
Handle Backend::allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts)
{
    require_some(tensors);
    if (opts.reduceOp.op_ != ReduceOp::SUM)
        refuse("unsupported reduction operation: sparse tensors take only ReduceOp.SUM");
    PlainDispatch plain;
    auto work = begin(OpType::_ALLREDUCE_SPARSE, "sparse_all_reduce", tensors, tensors);
    at::Tensor own = tensors[0];
    for (size_t i = 1; i < tensors.size(); i++)
        own = own.add(tensors[i]);
    own = own.to(at::kCPU).coalesce();

    enum { ENTRIES, SPARSE_DIMS, ELEMENTS, TYPE, FACTS };
    at::Tensor facts = at::tensor({own._nnz(), own.sparse_dim(), own.numel(), int64_t(own.scalar_type())}, at::kLong);
    at::Tensor all_facts = at::empty({size_, FACTS}, at::kLong);
    c10d::AllgatherOptions gathering;
    gathering.timeout = opts.timeout;
    all_gather_single(all_facts, facts, gathering)->wait();
    if (!all_facts.slice(1, SPARSE_DIMS).eq(facts.slice(0, SPARSE_DIMS)).all().item<bool>())
        refuse("the ranks' sparse tensors differ in size, dtype or sparse dimensions; make them alike");
    std::vector<int64_t> entries;
    for (int rank = 0; rank < size_; rank++)
        entries.push_back(all_facts.data_ptr<int64_t>()[rank * FACTS + ENTRIES]);

    Calls calls;
    Tensors gathered;
    for (const at::Tensor &rows : {own._indices().t(), own._values()}) {
        std::vector<int64_t> shape = rows.sizes().vec();
        size_t row_len = size_t(c10::multiply_integers(shape.begin() + 1, shape.end())) * rows.element_size();
        shape[0] = std::accumulate(entries.begin(), entries.end(), int64_t{0});
        gathered.push_back(at::empty(shape, rows.options()));
        size_t from = work->operands.read(rows), to = work->operands.write(gathered.back());
        calls.push_back(receiving(args_for(LMCOLL_ALLGATHERV, work->operands.address(from), nullptr, rows.nbytes()),
                                  work->keep(cut(work->operands.address(to), row_len, entries))));
    }
    work->conclude = [tensors, gathered] {
        PlainDispatch plain;
        at::Tensor sum = at::_sparse_coo_tensor_unsafe(gathered[0].t().contiguous(), gathered[1], tensors[0].sizes(),
                                                       gathered[1].options().layout(at::kSparse))
                             .coalesce();
        for (const at::Tensor &tensor : tensors)
            tensor.copy_(sum);
    };
    return start(work, calls, opts);
}

Handle Backend::reduce(Tensors &tensors, const c10d::ReduceOptions &opts)
{
    auto work = begin(OpType::REDUCE, "reduce", tensors, tensors);
    bool is_root = opts.rootRank == rank_;
    size_t own = is_root ? work->operands.write(only(tensors)) : work->operands.read(only(tensors));
    char *data = work->operands.address(own);
    lmcoll_args args = args_for(LMCOLL_REDUCE, is_root ? LMCOLL_IN_PLACE : data, is_root ? data : nullptr,
                                size_t(tensors[0].numel()), opts.rootRank);
    return start(work, reducing(args, *work, work->operands.tensor(own), opts.reduceOp, size_), opts);
}

Handle Backend::reduce_scatter(Tensors &outputs, TensorLists &inputs, const c10d::ReduceScatterOptions &opts)
{
    const Tensors &shares = for_each_rank(only(inputs), size_);
    require_alike(shares[size_t(rank_)], only(outputs), shares[size_t(rank_)].numel());
    auto work = begin(OpType::REDUCE_SCATTER, "reduce_scatter", shares, outputs);
    size_t from = work->operands.read(pack(shares)), to = work->operands.write(outputs[0]);
    Operands::Blocks elements;
    for (const at::Tensor &share : shares)
        elements.counts.push_back(size_t(share.numel()));
    lmcoll_args args = args_for(LMCOLL_REDUCE_SCATTER, work->operands.address(from), work->operands.address(to), 0);
    args.recv_counts = work->keep(std::move(elements)).counts.data();
    return start(work, reducing(args, *work, work->operands.tensor(to), opts.reduceOp, size_), opts);
}

Handle Backend::reduce_scatter_single_coalesced(Tensors &outputs, Tensors &inputs,
                                                const c10d::ReduceScatterOptions &opts)
{
    require_pairs(outputs, inputs);
    auto work = begin(OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", inputs, outputs);
    Operands &operands = work->operands;
    size_t from = operands.add_all(inputs, false), to = operands.add_all(outputs, true);
    operands.separate();
    Calls calls;
    for (size_t i = 0; i < inputs.size(); i++) {
        require_alike(outputs[i], inputs[i], outputs[i].numel() * size_);
        lmcoll_args args = args_for(LMCOLL_REDUCE_SCATTER_BLOCK, operands.address(from + i), operands.address(to + i),
                                    size_t(outputs[i].numel()));
        calls.push_back(reducing(args, *work, operands.tensor(to + i), opts.reduceOp, size_));
    }
    return start(work, calls, opts);
}

// ---- Collectives that only move data ----

Handle Backend::barrier(const c10d::BarrierOptions &opts)
{
    return start(begin(OpType::BARRIER, "barrier", {}, {}), args_for(LMCOLL_BARRIER, nullptr, nullptr, 0), opts);
}

Handle Backend::broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts)
{
    if (size_t(opts.rootTensor) >= tensors.size())
        refuse("invalid root tensor: there are ", tensors.size(), " tensors, and none has the index ", opts.rootTensor);
    auto work = begin(OpType::BROADCAST, "broadcast", tensors, tensors);
    at::Tensor data = tensors.size() == 1 ? tensors[0] : pack(tensors[size_t(opts.rootTensor)]);
    for (size_t i = 0; i < tensors.size() && tensors.size() > 1; i++) {
        require_alike(data, tensors[i], data.numel());
        work->operands.unpack_later(tensors[i], data);
    }
    size_t own = opts.rootRank == rank_ ? work->operands.read(data) : work->operands.write(data);
    return start(work, args_for(LMCOLL_BCAST, nullptr, work->operands.address(own), data.nbytes(), opts.rootRank),
                 opts);
}

// Each of `copies` has a tensor for every input of every rank.
Handle Backend::gather_flat(const TensorLists &copies, Tensors &inputs, const c10d::AllgatherOptions &opts)
{
    require_some(inputs);
    auto work = begin(OpType::ALLGATHER_COALESCED, "all_gather", inputs, copies[0]);
    Calls calls;
    for (size_t first = 0, end = 0; first < inputs.size(); first = end) {
        while (end < inputs.size() && inputs[end].scalar_type() == inputs[first].scalar_type())
            end++;
        at::Tensor own = pack(at::TensorList(&inputs[first], end - first));
        PlainDispatch plain;
        at::Tensor all = at::empty({own.numel() * size_}, own.options());
        for (const Tensors &outputs : copies) {
            if (outputs.size() != inputs.size() * size_t(size_))
                refuse("invalid output size: give each of the ", size_, " ranks' ", inputs.size(), " inputs an output");
            int64_t offset = 0;
            for (size_t i = 0; i < outputs.size(); i++) {
                size_t input = i % inputs.size();
                if (input < first || input >= end)
                    continue;
                require_alike(inputs[input], outputs[i], inputs[input].numel());
                offset = work->operands.unpack_later(outputs[i], all, offset);
            }
        }
        size_t from = work->operands.read(own), to = work->operands.write(all);
        calls.push_back(
            args_for(LMCOLL_ALLGATHER, work->operands.address(from), work->operands.address(to), own.nbytes()));
    }
    return start(work, calls, opts);
}

Handle Backend::allgather_coalesced(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts)
{
    Tensors all;
    for (const Tensors &of_one_rank : outputs) {
        require_pairs(of_one_rank, inputs);
        all.insert(all.end(), of_one_rank.begin(), of_one_rank.end());
    }
    return gather_flat({all}, inputs, opts);
}

Handle Backend::allgather(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts)
{
    if (inputs.size() > 1 && outputs.size() == inputs.size())
        return gather_flat(outputs, inputs, opts);
    const at::Tensor &input = only(inputs);
    for (const at::Tensor &output : for_each_rank(only(outputs), size_))
        require_alike(input, output, &output == &outputs[0][size_t(rank_)] ? input.numel() : output.numel());
    auto work = begin(OpType::ALLGATHER, "all_gather", inputs, outputs[0]);
    Operands &operands = work->operands;
    size_t from = operands.read(input), to = operands.add_all(outputs[0], true);
    operands.separate();
    return start(work,
                 receiving(args_for(LMCOLL_ALLGATHERV, operands.address(from), nullptr, input.nbytes()),
                           work->keep(operands.blocks(to, size_t(size_)))),
                 opts);
}

// FSDP's input is its own part of the output.
static bool is_own_block(const at::Tensor &input, const at::Tensor &output, int rank)
{
    return input.layout() == at::kStrided && input.is_contiguous() && output.is_contiguous() &&
           input.key_set() == output.key_set() &&
           input.data_ptr() == static_cast<char *>(output.data_ptr()) + size_t(rank) * input.nbytes();
}

Handle Backend::all_gather_single_coalesced(Tensors &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts)
{
    require_pairs(outputs, inputs);
    auto work = begin(OpType::_ALLGATHER_BASE, "all_gather", inputs, outputs);
    Operands &operands = work->operands;
    size_t to = operands.add_all(outputs, true);
    c10::SmallVector<size_t, 2> from;
    for (size_t i = 0; i < inputs.size(); i++) {
        require_alike(inputs[i], outputs[i], inputs[i].numel() * size_);
        from.push_back(is_own_block(inputs[i], outputs[i], rank_) ? to + i : operands.read(inputs[i]));
    }
    operands.separate();
    Calls calls;
    for (size_t i = 0; i < inputs.size(); i++)
        calls.push_back(args_for(LMCOLL_ALLGATHER, from[i] == to + i ? LMCOLL_IN_PLACE : operands.address(from[i]),
                                 operands.address(to + i), inputs[i].nbytes()));
    return start(work, calls, opts);
}

// The root's tensor for each rank, all like `own`; none on other ranks.
static Tensors roots_list(const TensorLists &lists, const at::Tensor &own, bool is_root, int size)
{
    Tensors tensors = is_root ? for_each_rank(only(lists), size) : Tensors();
    for (const at::Tensor &tensor : tensors)
        require_alike(own, tensor, own.numel());
    return tensors;
}

Handle Backend::gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &opts)
{
    Tensors blocks = roots_list(outputs, only(inputs), opts.rootRank == rank_, size_);
    auto work = begin(OpType::GATHER, "gather", inputs, blocks);
    Operands &operands = work->operands;
    size_t from = operands.read(inputs[0]), to = operands.add_all(blocks, true);
    operands.separate();
    lmcoll_args args = args_for(LMCOLL_GATHERV, operands.address(from), nullptr, inputs[0].nbytes(), opts.rootRank);
    return start(work, receiving(args, work->keep(operands.blocks(to, blocks.size()))), opts);
}

Handle Backend::scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &opts)
{
    Tensors blocks = roots_list(inputs, only(outputs), opts.rootRank == rank_, size_);
    auto work = begin(OpType::SCATTER, "scatter", blocks, outputs);
    Operands &operands = work->operands;
    size_t from = operands.add_all(blocks, false), to = operands.write(outputs[0]);
    operands.separate();
    lmcoll_args args = args_for(LMCOLL_SCATTERV, nullptr, operands.address(to), outputs[0].nbytes(), opts.rootRank);
    return start(work, sending(args, work->keep(operands.blocks(from, blocks.size()))), opts);
}

static lmcoll_args exchanging(Work &work, Operands::Blocks sent, Operands::Blocks received)
{
    return receiving(sending(args_for(LMCOLL_ALLTOALLV, nullptr, nullptr, 0), work.keep(std::move(sent))),
                     work.keep(std::move(received)));
}

Handle Backend::alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts)
{
    auto work = begin(OpType::ALLTOALL, "all_to_all", for_each_rank(inputs, size_), for_each_rank(outputs, size_));
    Operands &operands = work->operands;
    size_t from = operands.add_all(inputs, false), to = operands.add_all(outputs, true);
    operands.separate();
    return start(work, exchanging(*work, operands.blocks(from, inputs.size()), operands.blocks(to, outputs.size())),
                 opts);
}

// Cuts a tensor along its first dimension, evenly if `rows` is empty.
static Operands::Blocks split_rows(const at::Tensor &tensor, char *address, std::vector<int64_t> rows, int size)
{
    int64_t total = tensor.dim() > 0 ? tensor.size(0) : 1, left = total;
    if (rows.empty())
        rows.assign(size_t(size), total / size);
    for (int64_t count : rows)
        left = count < 0 || count > left ? -1 : left - count;
    if (rows.size() != size_t(size) || left != 0)
        refuse("a tensor of ", total, " rows cannot be split as ", at::IntArrayRef(rows), " among ", size,
               " ranks; give a size for each rank, and make them add up");
    return cut(address, total > 0 ? tensor.nbytes() / size_t(total) : 0, rows);
}

Handle Backend::all_to_all_single(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                                  std::vector<int64_t> &input_rows, const c10d::AllToAllOptions &opts)
{
    require_alike(input, output, output.numel());
    auto work = begin(OpType::ALLTOALL_BASE, "all_to_all", {input}, {output});
    Operands &operands = work->operands;
    size_t from = operands.read(input), to = operands.write(output);
    operands.separate();
    return start(work,
                 exchanging(*work, split_rows(input, operands.address(from), input_rows, size_),
                            split_rows(output, operands.address(to), output_rows, size_)),
                 opts);
}

// ---- Messages ----

Handle Backend::send(Tensors &tensors, int peer, int tag)
{
    auto work = begin(OpType::SEND, "send", tensors, tensors);
    const char *data = work->operands.address(work->operands.read(only(tensors)));
    check(lmtorch_send(group_, work->launch(), data, tensors[0].nbytes(), peer, tag));
    return work;
}

Handle Backend::receive(OpType type, const char *title, Tensors &tensors, int peer, int tag)
{
    auto work = begin(type, title, tensors, tensors);
    char *data = work->operands.address(work->operands.write(only(tensors)));
    check(lmtorch_recv(group_, work->launch(), data, tensors[0].nbytes(), peer, tag));
    return work;
}

Handle Backend::recv(Tensors &tensors, int peer, int tag)
{
    if (peer < 0)
        refuse("the source is ", peer, "; give a rank from 0 up, or None");
    return receive(OpType::RECV, "recv", tensors, peer, tag);
}

Handle Backend::recvAnysource(Tensors &tensors, int tag)
{
    return receive(OpType::RECVANYSOURCE, "recvAnySource", tensors, LMCOLL_ANY_RANK, tag);
}

} // namespace lmngr
