"""A small data-parallel job, started by a launcher or by itself. Each sample takes 10 MiB."""

import argparse
import json
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--last-rank-mib", type=int, default=0, help="what the last rank holds besides")
parser.add_argument("--mistake", choices=["first-card"])
parser.add_argument("--spawn", action="store_true", help="start one worker for each card")
args = parser.parse_args()


def work(local_rank, **rendezvous):
    torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", local_rank), **rendezvous)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    on_cpu, pair = dist.new_group(backend="gloo"), dist.new_subgroups(2)[0]
    name = ["run-1" if rank == 0 else None]
    dist.broadcast_object_list(name, src=0)
    assert name == ["run-1"]

    besides = torch.empty(
        (rank == world_size - 1) * args.last_rank_mib << 20, dtype=torch.uint8, device="cuda"
    )
    if args.mistake == "first-card":
        besides = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda:0")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.PReLU().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    samples = torch.empty(args.batch_size, 10 << 18, device="cuda")
    for _ in range(3):
        loss = model(samples[:1, :8]).sum()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach(), group=pair)
    gathered = [None] * world_size
    dist.all_gather_object(gathered, besides.numel(), group=on_cpu)
    dist.barrier()
    print(json.dumps({"rank": rank, "world_size": world_size, "cards": torch.cuda.device_count()}))
    dist.destroy_process_group()


def spawned(local_rank, world_size):
    work(local_rank, init_method="tcp://127.0.0.1:29517", rank=local_rank, world_size=world_size)


if __name__ == "__main__":
    if args.spawn:
        torch.multiprocessing.spawn(spawned, (torch.cuda.device_count(),), torch.cuda.device_count())
    else:
        work(int(os.environ["LOCAL_RANK"]))
