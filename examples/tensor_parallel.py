"""Run the MLP of one block of a Llama-style model across ranks, and compare it with one rank's result.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import skinnygemm as sg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--mlp", default="model.layers.0.mlp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    device = torch.device(args.device, int(os.environ["LOCAL_RANK"])) if args.device == "cuda" else torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

    checkpoint = sg.load(args.model)
    gate, up, down = (f"{args.mlp}.{part}_proj" for part in ("gate", "up", "down"))
    first = sg.torch.ColumnParallel.from_checkpoint(checkpoint, [gate, up], device=device)
    second = sg.torch.RowParallel.from_checkpoint(checkpoint, down, device=device)

    torch.manual_seed(0)
    x = torch.randn(4, checkpoint.shape(gate)[1]).to(device)
    y = second(first(x, activation="swiglu"))
    shapes = " and ".join(str(tuple(it.linear.weight.shape)) for it in (first, second))
    print(f"rank {dist.get_rank()} holds {shapes}", flush=True)

    if dist.get_rank() == 0:

        def whole(name: str, x: torch.Tensor) -> torch.Tensor:
            bias = checkpoint.bias(name)
            bias_tensor = None if bias is None else torch.from_numpy(bias.astype("f4")).to(device)
            return sg.linear(x, checkpoint.weight(name, device), bias_tensor)

        alone = whole(down, torch.nn.functional.silu(whole(gate, x)) * whole(up, x))
        print(f"relative difference from one rank: {(y - alone).abs().max() / alone.abs().max():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
