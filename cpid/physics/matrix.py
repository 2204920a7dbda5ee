"""Symmetric matrices with the sparsity of a tree, and their LᵀDL factorization (Featherstone 2008, chapter 6).

Entry (i, j) can be nonzero only if dof j is i or an ancestor of it. So row i is stored contiguously, from the root
to the diagonal, and each ancestor's row has the same columns as a prefix of it.

A constraint between two branches breaks that rule. Merging their two chains of ancestors into one restores it, in a
deeper tree. A world that lacks the constraint has zeros in the new entries, which change none of its sums.
"""

from cpid.core.jit import helper, inlined
from cpid.physics.data import Data
from cpid.physics.formulas import formula, unroll_descending
from cpid.physics.model import Model
from cpid.physics.structs import Real, Table

_MAX_UNROLLED_LENGTH = 14
"""Rows up to this length are eliminated by unrolled code, because loop overhead would exceed their arithmetic."""


@inlined
def _merge_chains(data: Data, first: int, second: int) -> None:
    while first != second and min(first, second) >= 0:
        higher_dof, lower_dof = max(first, second), min(first, second)
        first, second = data.dofs[higher_dof].parent, lower_dof
        data.dofs[higher_dof].parent = max(first, second)


@inlined
def get_loop_ends(model: Model, data: Data, index: int) -> tuple[int, int]:
    """Return the two last dofs of loop `index`. The joint equalities come first, and then the body pairs."""
    if index < model.joint_equality_count:
        joint_equality = model.joint_equalities[index]
        return model.joints[joint_equality.first].dof, model.joints[joint_equality.second].dof
    body_pair = data.body_pairs[index - model.joint_equality_count]
    return model.bodies[body_pair.body].end_dof - 1, model.bodies[body_pair.other_body].end_dof - 1


@helper
def update_layout(model: Model, data: Data) -> None:
    """Compute the sparse layout of the dofs that are not eliminated, for the current loops."""
    if data.has_default_layout and not data.body_pair_count:
        return
    dof_count, data.has_default_layout = model.trees[data.last_tree].end_dof, int(data.body_pair_count == 0)
    for index in range(dof_count):
        data.dofs[index].parent = model.dofs[index].parent
    for index in range(model.joint_equality_count + data.body_pair_count):
        first, second = get_loop_ends(model, data, index)
        _merge_chains(data, first, second)
    start = data.matrix_dof_count = 0
    for index in range(dof_count):
        dof = data.dofs[index]
        if dof.is_eliminated:
            continue
        data.matrix_dofs[data.matrix_dof_count] = index
        data.matrix_dof_count += 1
        dof.row_start, dof.depth = start, data.dofs[dof.parent].depth + 1 if dof.parent >= 0 else 0
        column = index
        for depth in range(dof.depth, -1, -1):
            data.columns[start + depth] = column
            column = data.dofs[column].parent
        start += dof.depth + 1
    data.entry_count = start


@inlined
def get_entry_index(data: Data, row: int, column: int) -> int:
    """Return the storage index of entry (`row`, `column`), where `column` <= `row`."""
    return data.dofs[row].row_start + data.dofs[column].depth


@formula
def _compute_reciprocal(value: Real) -> Real:
    return 1 / value


@formula
def _subtract_product(total: Real, first: Real, second: Real) -> Real:
    return total - first * second


@formula
def _subtract_product_in_place(table: Table[Real], index: int, first: Real, second: Real) -> None:
    table[index] -= first * second


@formula
def _eliminate_near_root(data: Data, start: int, depth: int, inverse_pivot: Real, pivot_value: Real) -> None:
    factors, solution, columns, dofs = data.factors, data.direction, data.columns, data.dofs
    for level in unroll_descending(depth, _MAX_UNROLLED_LENGTH):
        ancestor, ratio = columns[start + level], factors[start + level] * inverse_pivot
        ancestor_start = dofs[ancestor].row_start
        for column in range(level + 1):
            factors[ancestor_start + column] -= ratio * factors[start + column]
        solution[ancestor] -= ratio * pivot_value


@helper
def eliminate_rows(data: Data, first_row: int) -> None:
    """Factorize `factors` from its last row down to `first_row`, and apply the same row operations to `direction`."""
    factors = data.factors
    solution = data.direction
    columns = data.columns
    dofs = data.dofs
    for row in range(data.matrix_dof_count - 1, first_row - 1, -1):
        index = data.matrix_dofs[row]
        start, depth = dofs[index].row_start, dofs[index].depth
        inverse_pivot, pivot_value = _compute_reciprocal(factors[start + depth]), solution[index]
        factors[start + depth] = inverse_pivot
        for level in range(depth - 1, _MAX_UNROLLED_LENGTH - 1, -1):
            ancestor, ratio = columns[start + level], factors[start + level] * inverse_pivot
            for column in range(level + 1):
                _subtract_product_in_place(factors, dofs[ancestor].row_start + column, ratio, factors[start + column])
            _subtract_product_in_place(solution, ancestor, ratio, pivot_value)
        _eliminate_near_root(data, start, depth, inverse_pivot, pivot_value)


@helper
def substitute_rows(data: Data, first_row: int) -> None:
    """After `eliminate_rows`, complete the solution in `direction`, given its entries before `first_row`."""
    factors, solution, columns, dofs = data.factors, data.direction, data.columns, data.dofs
    for row in range(first_row, data.matrix_dof_count):
        index = data.matrix_dofs[row]
        start, depth, total = dofs[index].row_start, dofs[index].depth, solution[index]
        for level in range(depth):
            total = _subtract_product(total, factors[start + level], solution[columns[start + level]])
        solution[index] = total * factors[start + depth]
