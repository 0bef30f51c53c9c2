"""A script that knows nothing of lmngr. It forks its second rank, to import PyTorch only once."""
import datetime
import os
import sys

import torch
import torch.distributed as dist

assert "lmngr" not in sys.modules
if os.environ.get("LMNGR_REPLACE_GLOO") != "1":
    assert [name for name in sys.modules if "lmngr" in name] == ["_lmngr_torch"]

# PyTorch's checking wrapper hides a backend's options, and some releases crash in DDP with it, also under Gloo.
is_wrapped = dist.get_debug_level() == dist.DebugLevel.DETAIL
rank = int(os.fork() == 0)
for attempt, backend in enumerate([None, "gloo", "cpu:gloo"]):
    dist.init_process_group(backend, f"file://{sys.argv[1]}/{attempt}", rank=rank, world_size=2)
    group = dist.new_group(backend="gloo")
    assert dist.get_backend(group) == "gloo"
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(datetime.timedelta(minutes=7), group)
    if not is_wrapped:
        assert group._get_backend(torch.device("cpu")).options._timeout == datetime.timedelta(minutes=7)
    dist.all_reduce(total := torch.tensor(rank + 1))
    dist.all_reduce(total, group=group)
    assert total == 6
    dist.monitored_barrier(group)
    if attempt == 1 and not is_wrapped:
        group = dist.split_group(split_ranks=[[0, 1]]) if hasattr(dist, "set_timeout") else group
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.tensor([2.0 * rank])).backward()
        assert model.module.weight.grad == 1
    dist.destroy_process_group()

# As vLLM makes its groups.
store = dist.FileStore(f"{sys.argv[1]}/own", 2)
backend = dist.distributed_c10d.ProcessGroupGloo(store, rank, 2, timeout=datetime.timedelta(minutes=1))
assert isinstance(backend, dist.distributed_c10d.ProcessGroupGloo)
backend.broadcast([total := torch.tensor(rank + 5)]).wait()
assert total == 5
backend.barrier().wait()
if rank == 0:
    assert os.wait()[1] == 0
else:
    del backend
    os._exit(0)
