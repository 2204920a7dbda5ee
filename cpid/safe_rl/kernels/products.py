"""A float32 matrix product that skips the zeros of its left operand.

Half of a ReLU's outputs and gradients are zero, and so is the gradient of a sample that PPO clips, which BLAS cannot
use. This product also adds the bias and applies the ReLU in the same pass, and involves no thread pool.

Indices are unsigned in the inner loops, because numba's test for a negative one would prevent vectorization.
"""

import numpy as np
from numba import uintp

from cpid.core.jit import helper
from cpid.safe_rl.kernels.vectors import BLOCK_SIZE, combine_rows, find_nonzero_mask

# These are NumPy integers because numba compiles a function again for each Python literal that it receives.
NEITHER, LEFT, RIGHT = np.int64(0), np.int64(1), np.int64(2)
"""Which operand to transpose."""

_CACHE_LINE_BYTES = 64


@helper
def multiply_matrices(
    left: np.ndarray, right: np.ndarray, transposed: np.int64, bias: np.ndarray, gate: np.ndarray, floor: float
) -> np.ndarray:
    """Return max(`bias`ᵀ + `left` @ `right`, `floor`), with 0 where `gate`, of the same shape, is at most 0.

    All are C-contiguous matrices, and `bias` is a column. It and `gate` are ignored if they have no rows.
    """
    row_count, depth = left.shape[::-1] if transposed == LEFT else left.shape
    right_depth, column_count = right.shape[::-1] if transposed == RIGHT else right.shape
    if depth != right_depth or len(bias) not in (0, column_count):
        raise ValueError("the shapes of a layer's inputs, weight and bias do not match")
    # Whole vectors are read and written, so each row is padded to a multiple of their size.
    padded_count = -(-column_count // BLOCK_SIZE) * BLOCK_SIZE
    result, initial = _allocate_aligned(row_count, padded_count), np.zeros(padded_count, np.float32)
    gate = _resize_rows(gate, padded_count)
    for column in range(len(bias)):
        initial[column] = bias[column, 0]
    buffer, masks = _allocate_aligned(np.int64(BLOCK_SIZE), np.int64(BLOCK_SIZE)), np.empty(row_count, np.int64)
    row_stride, term_stride = (4, 4 * row_count) if transposed == LEFT else (4 * depth, 4)
    for start in range(0, max(depth, 1), BLOCK_SIZE):
        term_count = min(BLOCK_SIZE, depth - start)
        is_last = start + term_count == depth
        _find_nonzero_terms(left, transposed == LEFT, start, term_count, masks)
        for column in range(0, column_count, BLOCK_SIZE):
            # `buffer` stays allocated while its address is in use, because the next block needs it too.
            block = _pack_block(right, transposed == RIGHT, start, term_count, column, buffer)
            for row in range(row_count):
                offset = 4 * (row * padded_count + column)
                combine_rows(
                    masks[row],
                    _get_address(left) + row * row_stride + start * term_stride,
                    term_stride,
                    block,
                    _get_address(result) + offset if start else _get_address(initial) + 4 * column,
                    _get_address(gate) + offset if is_last and len(gate) else 0,
                    np.float32(floor if is_last else -np.inf),
                    _get_address(result) + offset,
                )
    return _resize_rows(result, column_count)


@helper
def _get_address(array: np.ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@helper
def _allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    buffer = np.empty(row_count * column_count + _CACHE_LINE_BYTES // 4, np.float32)
    start = -_get_address(buffer) % _CACHE_LINE_BYTES // 4
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@helper
def _resize_rows(matrix: np.ndarray, column_count: int) -> np.ndarray:
    """Return `matrix` with its rows truncated, or padded with zeros, to `column_count` entries."""
    if matrix.shape[1] == column_count:
        return matrix
    result = np.zeros((len(matrix), column_count), np.float32)
    for row in range(len(matrix)):
        for column in range(min(column_count, matrix.shape[1])):
            result[row, column] = matrix[row, column]
    return result


@helper
def _find_nonzero_terms(left: np.ndarray, is_transposed: bool, start: int, term_count: int, masks: np.ndarray) -> None:
    """Set a bit in each row's mask for each term from `start` whose factor may be nonzero."""
    all_terms = -1 if term_count == BLOCK_SIZE else (1 << term_count) - 1
    if not is_transposed:
        for row in range(len(masks)):
            offset = row * left.shape[1] + start
            # A vector may extend into the following rows, but not past the last one.
            if offset + BLOCK_SIZE <= left.shape[0] * left.shape[1]:
                masks[row] = find_nonzero_mask(_get_address(left) + 4 * offset) & all_terms
            else:
                masks[row] = 0
                for term in range(term_count):
                    masks[row] |= np.int64(left[row, start + term] != 0) << term
    elif len(masks) < BLOCK_SIZE // 2:  # Too few for vector instructions.
        masks[:] = all_terms
    else:
        # 32-bit integers have the lanes of the float32 comparison.
        halves = np.zeros((2, len(masks)), np.uint32)
        for term in range(term_count):
            half, bit = uintp(term // 32), np.uint32(1 << term % 32)
            for row in range(len(masks)):
                halves[half, row] |= bit if left[uintp(start + term), row] != 0 else np.uint32(0)
        for row in range(len(masks)):
            masks[row] = np.int64(halves[0, row]) | np.int64(halves[1, row]) << 32


@helper
def _pack_block(
    right: np.ndarray, is_transposed: bool, start: int, term_count: int, column: int, buffer: np.ndarray
) -> np.int64:
    """Return the address of a contiguous block of `right` or its transpose, which is `buffer` if it needs a copy."""
    if not is_transposed and right.shape[1] == BLOCK_SIZE:
        return _get_address(right) + 4 * BLOCK_SIZE * start
    width = min(BLOCK_SIZE, right.shape[0 if is_transposed else 1] - column)
    if width < BLOCK_SIZE:
        buffer[:] = 0
    for term in range(term_count):
        if is_transposed:
            for index in range(width):
                buffer[term, index] = right[uintp(column + index), uintp(start + term)]
        else:
            for index in range(width):
                buffer[term, index] = right[uintp(start + term), uintp(column + index)]
    return _get_address(buffer)
