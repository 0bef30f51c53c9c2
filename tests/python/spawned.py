"""Ranks that leave without destroy_process_group(), while a future, a receive and a collective are unfinished."""
import sys
import time

import lmngr.torch  # noqa: F401
import torch
import torch.distributed as dist


def main(rank):
    dist.init_process_group("lmngr", rank=rank, world_size=2)
    group = dist.new_group()
    if rank == 0:
        dist.all_reduce(torch.ones(1000), group=group, async_op=True).get_future().then(lambda done: done.value())
        dist.irecv(torch.ones(1), 1, group)
    time.sleep(0.5 * rank)
    work = dist.all_reduce(total := torch.full([1 << 20], rank + 1), async_op=True)
    if rank == 1:
        work.wait()
        print(f"sums {total.unique().tolist()}")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method=sys.argv[1])
