"""Small tensor functions that every learner uses. Shapes: T steps, N environments, S stacked frames, K actions."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CPU_CHUNK_SIZE = 128  # images whose activations fit a CPU's cache


def as_float(obs: Tensor) -> Tensor:
    """Observations as stored, to float32. Bytes are read as fractions of 255."""
    return obs / 255 if obs.dtype == torch.uint8 else obs


def masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else logits.masked_fill(~mask, -1e9)  # not −inf, for which p log p would be NaN


def gumbel(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Noise that turns the argmax of some logits into a sample from their softmax."""
    return -(-torch.rand(*shape, generator=generator).clamp(min=1e-30).log()).log()


def stacked(obs: Tensor, frame: Tensor, keep: Tensor | None = None) -> Tensor:
    """Pushes a frame [N, ...] onto a stack [N, S, ...], oldest first. Where `keep` [N] is false, the stack starts as zeros."""
    if obs.shape[1] == 1:
        return frame[:, None]
    older = obs[:, 1:] if keep is None else obs[:, 1:] * keep.view(-1, *[1] * frame.dim())
    return torch.cat([older, frame[:, None]], 1)


def overwrite(old: Tensor, new: Tensor, where: Tensor | None) -> None:
    """Copies `new` [N, ...] into `old`: in the rows `where` [N] is true, or in all."""
    old.copy_(new if where is None else torch.where(where.view(-1, *[1] * (new.dim() - 1)), new, old))


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """sums[t] = terms[t] + decay[t] × sums[t + 1], for [T, ...]. Each pass doubles its range, so there are log T of them."""
    sums, decay = terms.clone(), decay.clone()
    for power in range((len(terms) - 1).bit_length()):
        stride = 2**power
        sums[:-stride] += decay[:-stride] * sums[stride:]
        decay[:-stride] = decay[:-stride] * decay[stride:]
    return sums


def first_conv2d(images: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """`F.conv2d(as_float(images), weight, bias, stride)`, and faster on bytes at stride 4.

    Each 4×4 patch becomes channels. An 8×8 convolution of stride 4 is then a 2×2 one of stride 1.
    """
    if images.dtype != torch.uint8 or stride != 4 or any(size % 4 for size in (*images.shape[2:], *weight.shape[2:])):
        return F.conv2d(as_float(images).contiguous(memory_format=torch.channels_last), weight, bias, stride)
    device = "cpu" if images.is_cpu else "cuda"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    packed_pixels = images.contiguous().view(torch.int32).unflatten(2, (-1, 4))  # four pixels each: [B, C, rows, 4, columns]
    patches = (
        packed_pixels.permute(0, 2, 4, 1, 3).contiguous().view(torch.uint8).flatten(3).to(dtype)
    )  # [B, rows, columns, C × 16]
    return F.conv2d(patches.permute(0, 3, 1, 2), F.pixel_unshuffle(weight, 4) / 255, bias)


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """`function(images)`, for a function that treats each image by itself. A CPU is faster on parts that fit its cache."""
    if not images.is_cpu or len(images) <= CPU_CHUNK_SIZE:
        return function(images)
    return torch.cat([function(part) for part in images.split(CPU_CHUNK_SIZE)])


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    return nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])


def clip_gradients(parameters: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scales the gradients, whose total norm is `norm`, so that it is at most `max_norm`."""
    nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Sets it for every parameter group. One that is a tensor changes in place, so that a graph need not be recorded again."""
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate


def explained_variance(returns: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    """The fraction of the returns' variance that the values explain, where the weight is 1. It is 0 for constant returns."""
    series, count = torch.stack([returns - values, returns]).flatten(1), weights.sum().clamp(min=1)
    centred = series - (series * weights.flatten()).sum(1, keepdim=True) / count
    unexplained, variance = (centred.square() * weights.flatten()).sum(1)
    return torch.where(variance > 0, 1 - unexplained / variance, 0)
