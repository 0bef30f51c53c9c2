"""Clusters points with mpi4py, through buffers and through pickled objects. All sums are exact."""
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.Get_rank(), world.Get_size()
counts = [300 + 17 * r for r in range(size)]
everything = np.random.default_rng(1).integers(0, 1000, (sum(counts), 2)).astype(float) if rank == 0 else None
points = np.empty((counts[rank], 2))
world.Scatterv([everything, [2 * count for count in counts]] if rank == 0 else None, points)
centres = world.bcast(points[:5].copy())

for _ in range(40):
    labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    sums = np.array([[*points[labels == k].sum(axis=0), (labels == k).sum()] for k in range(5)])
    world.Allreduce(MPI.IN_PLACE, sums)
    centres = sums[:, :2] / sums[:, 2:]


def keep_left(left, right, datatype):
    right[:] = left


first = np.array([rank + 7])
world.Allreduce(MPI.IN_PLACE, first, MPI.Op.Create(keep_left, commute=False))
half = world.Split(rank % 2)
results = world.gather((half.allgather(rank), world.alltoall([(rank, r) for r in range(size)]), int(first[0])))
world.Barrier()
if rank == 0:
    print("result:", centres.tolist(), results)
