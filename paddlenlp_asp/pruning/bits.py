"""Flat boolean tensors at a bit each, on their own device."""

import numpy as np
import paddle

from ..masks import arrays
from ..patches.tensors import flat_view, size_of


def pack(flags: paddle.Tensor) -> paddle.Tensor:
    padding = paddle.zeros([-size_of(flags) % 8], "int32")
    octets = paddle.concat([flags.astype("int32"), padding]).reshape([-1, 8])
    return (octets * _bit_values()).sum(1).astype("uint8")


def unpack(packed: paddle.Tensor, size: int) -> paddle.Tensor:
    if (host := arrays.host_view(packed)) is not None:
        return paddle.to_tensor(np.unpackbits(host, count=size, bitorder="little").view(bool), place="cpu")
    flags = paddle.bitwise_and(packed.unsqueeze(1), _bit_values().astype("uint8"))
    return flat_view(flags.astype("bool"), 0, size)


def _bit_values() -> paddle.Tensor:
    # Compute them on the device, because a copy from the host would make the host wait.
    return paddle.bitwise_left_shift(paddle.ones([8], "int32"), paddle.arange(8, dtype="int32"))
