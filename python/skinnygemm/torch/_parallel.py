"""A ``Linear`` that is split over the ranks of ``torch.distributed``."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from skinnygemm import _core
from skinnygemm._checkpoint import Checkpoint
from skinnygemm._errors import ArgumentError, ArgumentTypeError
from skinnygemm.torch._linear import Linear, _parameter
from skinnygemm.torch._tensor import FLOATS, from_array, from_weight, torch_device


def _place(who: str, group: Any) -> tuple[int, int]:
    """This rank, and how many there are."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError(f"{who}: there is no process group; call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ArgumentError(f"{who}: rank {dist.get_rank()} is no member of the group")
    return dist.get_rank(group), dist.get_world_size(group)


def _share(who: str, checkpoint: Checkpoint, name: str, dim: int, group: Any) -> slice:
    if not isinstance(checkpoint, Checkpoint):
        raise ArgumentTypeError(f"{who}: checkpoint is of type {type(checkpoint).__name__}; it must be what load gives")
    (rank, ranks), size = _place(who, group), checkpoint.shape(name)[dim]
    if size % ranks:
        raise ArgumentError(f"{who}: {name!r} has {size} {['rows', 'columns'][dim]}, which {ranks} ranks cannot share")
    return slice(size // ranks * rank, size // ranks * (rank + 1))


def _bias(checkpoint: Checkpoint, name: str, device: Any) -> torch.Tensor | None:
    stored = checkpoint.bias(name)
    return None if stored is None else from_array(stored).to(device, torch.float32)


class _Parallel(torch.nn.Module):
    def __init__(self, linear: Linear, group: Any) -> None:
        super().__init__()
        if not isinstance(linear, Linear):
            kind = type(linear).__name__
            raise ArgumentTypeError(f"{type(self).__name__}: linear is of type {kind}; it must be an sg.torch.Linear")
        self.linear, self.group = linear, group
        self._rank, self._ranks = _place(type(self).__name__, group)


class ColumnParallel(_Parallel):
    """Each rank's ``linear`` has an equal share of the outputs, and takes the whole input.

    The result is that share, which is what a ``RowParallel`` takes. With ``gather`` it is all the shares, side by side.
    """

    __module__ = "skinnygemm.torch"

    def __init__(self, linear: Linear, *, group: Any = None, gather: bool = False) -> None:
        super().__init__(linear, group)
        self.gather = gather

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        names: str | Sequence[str],
        *,
        device: str | torch.device = "cpu",
        group: Any = None,
        gather: bool = False,
        batch_invariant: bool = False,
    ) -> "ColumnParallel":
        """Read this rank's rows of a layer. The rows of several, such as a gate and its up projection, are joined."""
        names = [names] if isinstance(names, str) else list(names)
        if not names or (gather and len(names) > 1):
            raise ArgumentError(f"ColumnParallel: names is {names}; it must have a layer, and with gather only one")
        shares = [(name, _share("ColumnParallel", checkpoint, name, 0, group)) for name in names]
        parts = [checkpoint.weight(name, rows=rows) for name, rows in shares]
        joined = _core.Weight.concat(parts) if len(parts) > 1 else parts[0]
        weight = from_weight(joined.to(_core.Staged(device)), torch_device(device))
        biases = [_bias(checkpoint, name, device) for name in names]
        pieces = [
            torch.zeros(rows.stop - rows.start, dtype=torch.float32, device=device) if bias is None else bias[rows]
            for bias, (_, rows) in zip(biases, shares, strict=True)
        ]
        bias = torch.cat(pieces) if any(it is not None for it in biases) else None
        return cls(Linear(weight, bias, batch_invariant=batch_invariant), group=group, gather=gather)

    def forward(self, input: torch.Tensor, *, activation: str | None = None) -> torch.Tensor:
        """``activation`` is that of ``linear``, and acts on the share."""
        share: torch.Tensor = self.linear(input, activation=activation)
        if not self.gather or self._ranks == 1:
            return share
        shares = [torch.empty_like(share) for _ in range(self._ranks)]
        dist.all_gather(shares, share, group=self.group)
        return torch.cat(shares, -1)


class RowParallel(_Parallel):
    """Each rank's ``linear`` has a share of the inputs, and takes just those. Every rank gets the whole result.

    ``bias`` counts once. Partial sums cross the ranks as ``reduce_dtype``: with float32, the result is rounded once.
    """

    __module__ = "skinnygemm.torch"
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        linear: Linear,
        bias: torch.Tensor | None = None,
        *,
        group: Any = None,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(linear, group)
        if linear.bias is not None:
            raise ArgumentError("RowParallel: linear has a bias, which every rank would add; give it as bias instead")
        if reduce_dtype not in FLOATS:
            raise ArgumentTypeError(
                f"RowParallel: reduce_dtype is {reduce_dtype!r}; it must be torch.float32, float16 or bfloat16"
            )
        self.register_parameter("bias", None if bias is None else _parameter("bias", bias, 1))
        # Only the first rank uses it. If that alone failed in a call, the others would wait for it.
        n, device = linear.out_features, linear.weight.device
        if bias is not None and (len(bias), bias.device) != (n, device):
            raise ArgumentError(
                f"RowParallel: bias is {list(bias.shape)} on {bias.device}; it must be [{n}] on {device}"
            )
        self.reduce_dtype: torch.dtype = reduce_dtype

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        name: str,
        *,
        device: str | torch.device = "cpu",
        group: Any = None,
        reduce_dtype: torch.dtype = torch.float32,
        batch_invariant: bool = False,
    ) -> "RowParallel":
        """Read this rank's columns of a layer."""
        columns = _share("RowParallel", checkpoint, name, 1, group)
        weight = from_weight(checkpoint.weight(name, _core.Staged(device), columns=columns), torch_device(device))
        linear = Linear(weight, batch_invariant=batch_invariant)
        return cls(linear, _bias(checkpoint, name, device), group=group, reduce_dtype=reduce_dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Take ``[..., K / ranks]`` to ``[..., N]``. The result has the type that a ``Linear`` would give it."""
        sums = self.linear(input, residual=None if self._rank else self.bias, out_dtype=self.reduce_dtype)
        if self._ranks > 1:
            dist.all_reduce(sums, group=self.group)
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
        result: torch.Tensor = sums.to(dtype if dtype in FLOATS else torch.bfloat16)
        return result
