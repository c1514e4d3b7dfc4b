"""Conditional recall on several processes, with DistributedDataParallel:
`torchrun --nproc-per-node 2 examples/distributed.py`. --batch-size counts for each process."""

import os

import torch
import torch.distributed as dist
from common.options import parse
from conditional_recall import make_recall_parser, train


def main() -> None:
    parser = make_recall_parser(__doc__)
    parser.set_defaults(length=5, batch_size=10, epochs=30)
    args = parse(parser, None)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this example with torchrun --nproc-per-node N")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    # With a process group, the shared loop shards the data and wraps the model. The layers need
    # nothing special: each process prepares the graph of its own batch.
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    try:
        train(args, prefix="distributed")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
