"""One storage as it was before a warm-up, held in little memory: a batch of images can fill most of a GPU."""

import copy

import torch
from torch import Tensor

from isaac_collect.tensors import is_zero

_LARGE_BYTES, _HUGE_BYTES = 2**20, 2**28
_BLOCK, _CHUNK_BLOCKS = 256, 4096


class Saved:
    def __init__(self, tensor: Tensor) -> None:
        self._live = live = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
        self._is_large = live.nbytes >= _LARGE_BYTES and not live.is_meta and not live.is_complex()
        self._is_rounded = live.is_cuda and live.is_floating_point()  # Some CUDA kernels add in no fixed order.
        self._before: Tensor | None = None  # all zeros, as buffers are at start-up
        if not (self._is_large and is_zero(live)):
            self._before = live.to("cpu" if live.is_cuda and live.nbytes >= _HUGE_BYTES else live.device, copy=True)

    def restore(self) -> None:
        self._live.zero_() if self._before is None else self._live.copy_(self._before)

    def zeroed(self) -> "Saved":
        twin = copy.copy(self)
        twin.forget()
        return twin

    def forget(self) -> None:
        """From now on, restore zeros."""
        self._before = None

    def agree(self, expected: Tensor, found: Tensor) -> bool:
        """Compares two summaries. The storage must be restored."""
        differs = (expected != found) & ((expected == expected) | (found == found))
        if not differs.any():
            return True
        if not self._is_rounded:
            return False
        # Allow an error that is small beside what the runs changed.
        error = (expected - found)[differs].double().norm()
        return bool(error <= 1e-2 * (expected - self.summary()).nan_to_num(0.0, 0.0, 0.0).double().norm())

    def summary(self) -> Tensor:
        """The values now. For a large storage, a weighted sum of each block of them, worked out in chunks."""
        live = self._live
        if not self._is_large:
            return live.clone()
        weights = torch.arange(_BLOCK, 2 * _BLOCK, dtype=torch.float64, device=live.device)
        whole = len(live) // _BLOCK * _BLOCK
        blocks = live[:whole].view(-1, _BLOCK)
        sums = weights.new_empty(len(blocks))
        per_chunk = _CHUNK_BLOCKS if live.is_cuda else _CHUNK_BLOCKS // 16
        for chunk, out in zip(blocks.split(per_chunk), sums.split(per_chunk)):
            torch.sum(
                chunk.to(torch.float64, copy=True).nan_to_num_(0.5, 2.0**200, -(2.0**200)).mul_(weights), 1, out=out
            )
        return torch.cat([sums, live[whole:].double()])
