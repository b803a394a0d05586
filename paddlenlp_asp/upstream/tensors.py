"""Views of a tensor's memory."""

import math

import paddle


def size_of(tensor: paddle.Tensor) -> int:
    """The number of elements, without the device round trip of `numel()`."""
    return math.prod(tensor.shape)


def flat_view(tensor: paddle.Tensor, begin: int = 0, size: int | None = None) -> paddle.Tensor:
    """`size` elements from `begin`, sharing memory with `tensor` and hidden from autograd.

    Ordinary slicing copies when Paddle's stride kernels are off, and a write to it would be lost.
    """
    flat = paddle.Tensor()
    tensor._share_buffer_to(flat)
    flat.get_tensor()._set_dims([size_of(tensor)])
    return flat if size is None else flat._slice(begin, begin + size)
