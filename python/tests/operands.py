"""Small integers, whose products and sums are exact in f32, so that results can be compared for equality."""

import torch

import skinnygemm as sg


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randint(-4, 5, shape).to(device, dtype)


def int4(n, k, device="cpu"):
    """A Weight and its values."""
    values = integers(n, k, device=device)
    scales = torch.ones(n, -(-k // 128), dtype=torch.bfloat16, device=device)
    return sg.Weight.from_codes(values.to(torch.int8), "int4", scales), values


def exact(x, weight, bias=0, dtype=None):
    return (x.double() @ weight.double().T + bias).to(dtype or x.dtype)
