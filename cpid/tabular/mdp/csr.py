"""Transition matrices in the compressed sparse row (CSR) form that the kernels take."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from cpid.core.jit import kernel

type Matrix = csr_array | np.ndarray
"""A transition matrix is dense only within `cpid.solve`, and only if it has few zeros."""
type CsrRows = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A CSR matrix's row pointers, columns and entries. For a dense matrix, the columns array is empty."""

vectorized_kernel = partial(kernel, fastmath={"reassoc", "contract"})


def get_csr_rows(matrix: Matrix) -> CsrRows:
    """Return the row pointers, columns and entries of a dense or canonical CSR `matrix`, as views if possible."""
    # Unsigned indices let numba omit its negative-index check on every entry.
    if isinstance(matrix, np.ndarray):
        pointers = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.uint32)
        return pointers, np.empty(0, np.uint32), _ensure_writeable(matrix.ravel())
    pointers, columns, entries = map(_ensure_writeable, (matrix.indptr, matrix.indices, matrix.data))
    return pointers.view(np.uint32), columns.view(np.uint32), entries


def _ensure_writeable(array: np.ndarray) -> np.ndarray:
    """numba treats a read-only array as a different type, and would recompile every kernel for it."""
    return array if array.flags.writeable else array.copy()


def to_canonical_csr(matrix: csr_array) -> csr_array:
    """Return `matrix` with the contiguous int32 indices and float64 entries that `get_csr_rows` requires."""
    index_arrays = (np.ascontiguousarray(array, np.int32) for array in (matrix.indices, matrix.indptr))
    return csr_array((np.ascontiguousarray(matrix.data, np.float64), *index_arrays), matrix.shape)


def to_csr(matrix: Matrix) -> csr_array:
    """Return `matrix` in CSR form. For a dense array this is many times faster than SciPy's conversion."""
    if not isinstance(matrix, np.ndarray):
        return matrix
    return csr_array(_compress_dense(_ensure_writeable(np.ascontiguousarray(matrix))), matrix.shape)


@kernel
def _compress_dense(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Pages that are never written are not allocated, so overallocating is cheaper than a pass to count nonzeros.
    entries, columns = np.empty(array.size), np.empty(array.size, np.int32)
    pointers, entry_count = np.zeros(len(array) + 1, np.int32), 0
    for row in range(len(array)):
        for column in range(array.shape[1]):
            if array[row, column] != 0:
                entries[entry_count], columns[entry_count] = array[row, column], column
                entry_count += 1
        pointers[row + 1] = entry_count
    return entries[:entry_count].copy(), columns[:entry_count].copy(), pointers


def select_rows(matrix: Matrix, row_indices: np.ndarray) -> Matrix:
    """Return the rows of `matrix` at `row_indices`."""
    if isinstance(matrix, np.ndarray):
        return matrix[row_indices]
    pointers, columns, entries = _select_csr_rows(get_csr_rows(matrix), row_indices.astype(np.uint32, copy=False))
    return csr_array((entries, columns.view(np.int32), pointers.view(np.int32)), (len(row_indices), matrix.shape[1]))


@kernel
def _select_csr_rows(rows: CsrRows, row_indices: np.ndarray) -> CsrRows:
    pointers, columns, entries = rows
    selected_pointers = np.zeros(len(row_indices) + 1, np.uint32)
    for index, row in enumerate(row_indices):
        selected_pointers[index + 1] = selected_pointers[index] + pointers[row + 1] - pointers[row]
    selected_columns = np.empty(selected_pointers[-1], np.uint32)
    selected_entries = np.empty(selected_pointers[-1])
    destination = np.uint64(0)
    for row in row_indices:
        for entry in range(pointers[row], pointers[row + 1]):
            selected_columns[destination], selected_entries[destination] = columns[entry], entries[entry]
            destination += np.uint64(1)
    return selected_pointers, selected_columns, selected_entries


@kernel
def update_selected_rows(
    rows: CsrRows, row_indices: np.ndarray, current_indices: np.ndarray, selection: CsrRows
) -> bool:
    """Update `selection` in place from the rows at `current_indices` to those at `row_indices`.

    Return False, leaving `selection` invalid, if a replaced row differs in length from its replacement.
    """
    (pointers, columns, entries), (selected_pointers, selected_columns, selected_entries) = rows, selection
    for index, row in enumerate(row_indices):
        if row != current_indices[index]:
            first, destination = pointers[row], selected_pointers[index]
            if pointers[row + 1] - first != selected_pointers[index + 1] - destination:
                return False
            for offset in range(pointers[row + 1] - first):
                selected_columns[destination + offset] = columns[first + offset]
                selected_entries[destination + offset] = entries[first + offset]
    return True


@vectorized_kernel
def compute_row_statistics(rows: CsrRows, state_count: int) -> tuple[bool, int, float]:
    """Return whether all entries are non-negative and in range, the maximum row length and the maximum |sum − 1|."""
    pointers, columns, entries = rows
    max_length, max_sum_error, invalid_count = np.uint32(0), 0.0, 0
    for row in range(np.uint64(len(pointers) - 1)):
        first, last, total = pointers[row], pointers[row + np.uint64(1)], 0.0
        for entry in range(first, last):
            total += entries[entry]
            invalid_count += not entries[entry] >= 0
        max_length, max_sum_error = max(max_length, np.uint32(last - first)), max(max_sum_error, abs(total - 1))
    max_column = np.uint32(0)
    for entry in range(len(columns)):
        max_column = max(max_column, columns[entry])
    return bool(invalid_count == 0 and max_column < state_count), int(max_length), max_sum_error
