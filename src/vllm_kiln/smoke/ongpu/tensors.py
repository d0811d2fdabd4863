"""Inputs, and the packed layouts that the kernels read."""

from collections.abc import Sequence

from .harness import Tensor, torch

GROUP = 128
# vLLM's ScalarType id of uint4b8: 4 mantissa bits at bit 8, a bias of 8 at bit 17, IEEE NaNs at bit 50.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def draw_normal(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def draw_positive(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.5


def draw_powers_of_two(*shape: int) -> Tensor:
    return 2.0 ** torch.randint(-2, 2, shape)


def to_int32(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def sum_offsets(lengths: Sequence[int]) -> Tensor:
    """Say where each run begins, and where the last one ends."""
    return to_int32([0, *lengths]).cumsum(0).int()


def to_column_major(matrix: Tensor) -> Tensor:
    return matrix.mT.contiguous().mT


def pack_rows(codes: Tensor) -> Tensor:
    """Pack eight rows of 4-bit codes to a row of to_int32, the first in the low bits, as GPTQ stores them."""
    shifts = torch.arange(0, 32, 4).view(8, 1)
    return (codes.unflatten(0, (-1, 8)) << shifts).sum(1).int()


def draw_int4_weight(rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a GPTQ weight: packed codes, a scale for each group of rows, and the matrix that they stand for."""
    codes = torch.randint(16, (rows, columns))
    scales = (draw_positive(rows // GROUP, columns) / 64).bfloat16()
    return pack_rows(codes), scales, (codes - 8) * scales.float().repeat_interleave(GROUP, 0)


def permute_marlin_scales(scales: Tensor, fp8_input: bool = False) -> Tensor:
    """Put scales in the order in which the threads of a warp read them."""
    tile = (4, 4, 2) if fp8_input else (8, 8, 1)
    return scales.reshape(-1, *tile).transpose(1, 2).reshape(scales.shape)


def decode_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Say what bytes of two E2M1 codes stand for, given a scale for each block of a row."""
    table = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in _FP4_MAGNITUDES])
    values = table[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()]
    return values * scales.float().repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def draw_fp4_matrix(rows: int, columns: int, block: int = 16) -> tuple[Tensor, Tensor, Tensor]:
    """Draw codes, block scales and their values. Each block holds a 6, so quantising the values is exact."""
    packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    packed[:, :: block // 2] |= 7
    scales = draw_powers_of_two(rows, columns // block)
    return packed, scales, decode_fp4(packed, scales)


def swizzle(scales: Tensor) -> Tensor:
    """Put block scales in the tensor cores' tiles of 128 rows by 4 columns."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    return scales.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
