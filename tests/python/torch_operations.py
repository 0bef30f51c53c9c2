"""The same seeded programs give the same results under lmngr and under Gloo."""
import random
import unittest

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from groups import RELEASE, run_group, run_group_on_two_hosts
from torch.distributed import ReduceOp

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEXES = [torch.complex64, torch.complex128]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
REDUCTIONS = [(dtype, op)
              for dtypes, ops in [(INTEGERS, ARITHMETIC + BITWISE), (FLOATS, ARITHMETIC + [ReduceOp.AVG]),
                                  (COMPLEXES, [ReduceOp.SUM, ReduceOp.AVG])]
              for dtype in dtypes for op in ops]
if RELEASE < (2, 13):  # Their Gloo has no average to compare with.
    REDUCTIONS = [(dtype, op) for dtype, op in REDUCTIONS if op != ReduceOp.AVG]


class Case:
    """One call's random choices. The numbers are small integers, whose sums and products are exact in any order."""

    def __init__(self, seed, group, may_stride):
        self.shared = random.Random(seed)
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.own = random.Random(seed * 8 + self.rank)
        self.may_stride = may_stride
        self.dtype, self.op = self.shared.choice([pair for pair in REDUCTIONS if not pair[0].is_complex])
        self.is_old = RELEASE < (2, 13)  # Its Gloo sums in every reduce-scatter of one tensor, whatever the operation.
        self.rows = self.shared.choice([0, 1, 2, 7, 300, 1500, 30_000])
        self.root = self.shared.randrange(self.size)
        self.options = {"group": group, "async_op": self.shared.random() < 0.5}

    def tensor(self, rows=None):
        """Gloo misreads some strided tensors, so it gets the same values in contiguous ones."""
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        values = torch.randint(-2, 3, (self.rows if rows is None else rows, 3), generator=generator).to(self.dtype)
        if self.dtype.is_complex:
            values = values + 1j * values.flip(0)
        layout = self.own.randrange(4) * self.may_stride
        if layout == 1:
            return values.t().contiguous().t()
        return values.repeat_interleave(2, 1)[:, ::2] if layout == 2 else values

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def finish(self, work):
        assert (work is not None) == self.options["async_op"]
        if work is not None:
            work.wait()


def all_reduce(case):
    case.finish(dist.all_reduce(tensor := case.tensor(), case.op, **case.options))
    return tensor


def all_reduce_coalesced(case):
    case.finish(dist.all_reduce_coalesced(tensors := [case.tensor(), case.tensor(5)], case.op, **case.options))
    return tensors


def reduce(case):
    case.finish(dist.reduce(tensor := case.tensor(), group_dst=case.root, op=case.op, **case.options))
    return tensor if case.rank == case.root else None


def reduce_scatter(case):
    rows = [case.rows + case.shared.randrange(3) for _ in range(case.size)]
    out, tensors = case.tensor(rows[case.rank]), [case.tensor(count) for count in rows]
    case.finish(dist.reduce_scatter(out, tensors, case.op, **case.options))
    return out


def reduce_scatter_tensor(case):
    out, tensor = case.tensor(case.rows + 1), case.tensor((case.rows + 1) * case.size)
    case.finish(dist.reduce_scatter_tensor(out, tensor, ReduceOp.SUM if case.is_old else case.op, **case.options))
    return out, tensor


def broadcast(case):
    case.finish(dist.broadcast(tensor := case.tensor(), group_src=case.root, **case.options))
    return tensor


def all_gather(case):
    case.finish(dist.all_gather(outs := case.tensors(), case.tensor(), **case.options))
    return outs


def all_gather_into_tensor(case):
    out, tensor = case.tensor((case.rows + 1) * case.size), case.tensor(case.rows + 1)
    if case.shared.random() < 0.5:
        tensor = out.chunk(case.size)[case.rank]
    case.finish(dist.all_gather_into_tensor(out, tensor, **case.options))
    return out


def all_gather_coalesced(case):
    outs = [[case.tensor(), case.tensor(2)] for _ in range(case.size)]
    case.finish(dist.all_gather_coalesced(outs, [case.tensor(), case.tensor(2)], **case.options))
    return outs


def gather(case):
    outs = case.tensors() if case.rank == case.root else None
    case.finish(dist.gather(case.tensor(), outs, group_dst=case.root, **case.options))
    return outs


def scatter(case):
    tensors = case.tensors() if case.rank == case.root else None
    case.finish(dist.scatter(out := case.tensor(), tensors, group_src=case.root, **case.options))
    return out


def all_to_all(case):
    case.finish(dist.all_to_all(outs := case.tensors(), case.tensors(), **case.options))
    return outs


def all_to_all_single(case):
    rows = [[case.shared.randint(0, case.rows) for _ in range(case.size)] for _ in range(case.size)]
    sent, received = rows[case.rank], [row[case.rank] for row in rows]
    uneven, even = case.tensor(sum(received)), case.tensor(case.rows * case.size)
    case.finish(dist.all_to_all_single(uneven, case.tensor(sum(sent)), received, sent, **case.options))
    case.finish(dist.all_to_all_single(even, case.tensor(len(even)), **case.options))
    return uneven, even


def coalescing_manager(case):
    outs = [case.tensor(2 * case.size), case.tensor(3 * case.size)]
    with dist.distributed_c10d._coalescing_manager(case.group):
        for out in outs:
            dist.all_gather_into_tensor(out, case.tensor(len(out) // case.size), case.group)
    case.finish(dist.barrier(**case.options))
    return outs


def futures(case):
    works = [dist.all_reduce(case.tensor(), case.op, case.group, async_op=True) for _ in range(3)]
    return torch.futures.wait_all([work.get_future().then(lambda done: done.value()[0].clone()) for work in works])


def functional_collectives(case):
    tensor = case.tensor(2 * case.size).float().contiguous()
    results = [functional.all_reduce(tensor, "sum", case.group), functional.broadcast(tensor, case.root, case.group),
               functional.all_gather_tensor(tensor, 0, case.group),
               functional.reduce_scatter_tensor(tensor, "sum" if case.is_old else "max", 0, case.group),
               functional.all_to_all_single(tensor, None, None, case.group)]
    dist.all_reduce(results[0], group=case.group)
    return [result + 0 for result in results]


def short_forms(case):
    tensor, outs = case.tensor(), case.tensors()
    case.group.allreduce(tensor, case.op).wait()
    case.group.allreduce([tensor], ReduceOp.MAX).wait()
    case.group.broadcast(tensor, case.root).wait()
    case.group.allgather(outs, tensor).wait()
    case.group.barrier().wait()
    return outs


def messages(case):
    if case.size == 1:
        return None
    group, after, before = case.group, (case.rank + 1) % case.size, (case.rank - 1) % case.size
    case.rows += 1  # Gloo cannot receive an empty tensor from any source.
    outs = [case.tensor() for _ in range(4)]
    works = [dist.isend(case.tensor(), group=group, group_dst=after, tag=tag) for tag in (1, 2, 3)]
    dist.recv(outs[0], group=group, group_src=before, tag=2)
    source = dist.recv(outs[1], group=group, tag=3)
    works.append(dist.irecv(outs[2], group=group, group_src=before, tag=1))
    works += dist.batch_isend_irecv([dist.P2POp(dist.irecv, outs[3], group=group, group_peer=before),
                                     dist.P2POp(dist.isend, case.tensor(), group=group, group_peer=after)])
    for work in works:
        work.wait()
    return outs, source


def objects(case):
    group, is_root = case.group, case.rank == case.root
    mine = [case.rank] * case.own.randrange(2000)
    everyone, gathered, spread, share, passed = [None] * case.size, [None] * case.size, [mine, 7], [None], [None]
    dist.all_gather_object(everyone, mine, group)
    dist.gather_object(mine, gathered if is_root else None, group=group, group_dst=case.root)
    dist.broadcast_object_list(spread, group=group, group_src=case.root)
    dist.scatter_object_list(share, everyone[::-1] if is_root else None, group=group, group_src=case.root)
    if case.rank == 1:
        dist.send_object_list([mine], group=group, group_dst=0)
    elif case.rank == 0 and case.size > 1:
        dist.recv_object_list(passed, group=group, group_src=1)
    dist.monitored_barrier(group)
    return torch.tensor(list(repr([everyone, gathered, spread, share, passed]).encode()))


def overlapping(case):
    """Gloo copies the tensors of these calls, so it reads all inputs before it writes an output."""
    rows = case.rows + 1
    tied, spread, shifted = (case.tensor(rows * case.size + 1).contiguous() for _ in range(3))
    case.finish(dist.all_reduce_coalesced([tied, tied, tied[1:]], case.op, **case.options))
    case.finish(dist.all_gather(list(spread[1:].chunk(case.size)), spread[:rows], **case.options))
    case.finish(dist.reduce_scatter_tensor(shifted[:rows], shifted[1:], **case.options))
    return tied, spread, shifted


def several_tensors(case):
    summed, spread, outs = [case.tensor() for _ in range(3)], case.tensors(), [case.tensors() + case.tensors()]
    case.group.allreduce(summed, ReduceOp.MAX if case.op == ReduceOp.AVG else case.op).wait()
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = case.root, case.size - 1
    case.group.broadcast(spread, options).wait()
    outs.append(case.tensors() + case.tensors())
    case.group.allgather(outs, [case.tensor(), case.tensor()]).wait()
    return summed, spread, outs


def sparse(case):
    tensor = case.tensor(case.rows + 1).float().clamp(min=case.own.choice([0, 2])).fmod(2)
    tensor = tensor.to_sparse(case.shared.choice([1, 2]))
    case.finish(dist.all_reduce(tensor, **case.options))
    return tensor.to_dense()


PROGRAMS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor, broadcast, all_gather,
            all_gather_into_tensor, all_gather_coalesced, gather, scatter, all_to_all, all_to_all_single,
            coalescing_manager, futures, functional_collectives, short_forms, messages, objects,
            overlapping, several_tensors, sparse]
if RELEASE < (2, 13):  # Their Gloo lacks these.
    PROGRAMS = [program for program in PROGRAMS if program not in (reduce_scatter, all_to_all)]


def compare(program, seed, groups, reduction=None):
    results = []
    for group in groups:
        case = Case(seed, group, may_stride=dist.get_backend(group) == "lmngr")
        case.dtype, case.op = reduction or (case.dtype, case.op)
        results.append(program(case))
    context = f"{program.__name__}, seed {seed}, {case.dtype}, {case.op}, {case.rows} rows"
    tolerance = {} if case.op == ReduceOp.AVG else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(*results, **tolerance, msg=lambda text: f"{context}: {text}")


def compare_all(rank, folder):
    size = dist.get_world_size()
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for seed, program in enumerate(PROGRAMS * 3, 1000 * size):
        compare(program, seed, groups)
    for seed, reduction in enumerate(REDUCTIONS):
        compare(all_reduce, seed, groups, reduction)
    movers = [broadcast, all_gather, scatter, all_to_all_single, messages] if RELEASE >= (2, 13) else []
    for seed, program in enumerate(movers):
        compare(program, seed, groups, (torch.complex64, ReduceOp.SUM))

    members = sorted(random.Random(size).sample(range(size), max(size - 2, min(size, 2))))
    groups = [dist.new_group(members), dist.new_group(members, backend="gloo")]
    for seed, program in enumerate(PROGRAMS if rank in members else []):
        compare(program, seed, groups)
    dist.barrier()


class AgainstGloo(unittest.TestCase):
    def test_one_to_five_ranks(self):
        for size in (1, 2, 3, 5):
            with self.subTest(size=size):
                run_group(size, compare_all)

    def test_across_two_network_namespaces(self):
        run_group_on_two_hosts(3, compare_all)
