"""Ranks that leave without destroy_process_group(), while a future and a receive are unfinished."""
import lmngr.torch  # noqa: F401
import torch
import torch.distributed as dist


def main(rank):
    dist.init_process_group("lmngr", rank=rank, world_size=2)
    group = dist.new_group()
    if rank == 0:
        dist.all_reduce(torch.ones(1000), group=group, async_op=True).get_future().then(lambda done: done.value())
        dist.irecv(torch.ones(1), 1, group)
    dist.all_reduce(total := torch.tensor(rank + 1))
    print(f"sum {total}")


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
