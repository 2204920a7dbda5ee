"""MuJoCo 2.3.3's projected Gauss-Seidel (PGS) solver, reproduced sweep for sweep because it often stops unconverged.

It minimizes, over the row forces f ≥ 0, the dual of the cost in `solver.py`:

    ½ fᵀ A f + fᵀ b,    A = J M⁻¹ Jᵀ + diag(1 / weight),    b = residual(a₀)

A sweep sets each force in turn to its minimizer, max(0, −(bᵢ + Σⱼ Aᵢⱼ fⱼ) / Aᵢᵢ), with the sum over j ≠ i. The
accelerations are then a₀ + M⁻¹ Jᵀ f. A world has far fewer rows than dofs, so A is formed explicitly, from
J M⁻¹ Jᵀ = Z D⁻¹ Zᵀ, where Z has the forces of `pgs_rows.py` and D the pivots of `articulated.py`.

Later versions of MuJoCo shuffle the rows and add momentum.
"""

from typing import Annotated, Any

import mujoco
import numpy as np

from cpid.core.jit import helper, inlined
from cpid.physics import articulated
from cpid.physics.data import BodyState, Data, QuadraticCost
from cpid.physics.formulas import formula, to_bits
from cpid.physics.lanes import maximum, where
from cpid.physics.model import Model
from cpid.physics.pgs_rows import (
    BLOCK_SIZE,
    FORCES,
    FREE_RESIDUAL,
    ROOT_DOF_COUNT,
    WARM_RESIDUAL,
    WEIGHT,
    Block,
    ConstraintRows,
)
from cpid.physics.spatial import add_outer_product, unpack_symmetric
from cpid.physics.structs import FloatArrayType, LaneMask, Real, Struct, StructInstance, Table, allocate_table

_Square = Annotated[Any, FloatArrayType(BLOCK_SIZE, BLOCK_SIZE)]
_TRIANGLE = np.tril_indices(ROOT_DOF_COUNT)
_ROOT = 1
"""The index of the floating body."""


class BlockState(Struct):
    """The solver's values for one block of rows."""

    diagonal: Block
    inverse_diagonal: Block
    target: Block
    """−bᵢ / Aᵢᵢ"""
    force: Block


class PgsSolver(Struct):
    min_improvement: float
    """A world stops after a sweep that lowers its cost by less."""
    blocks: Table[BlockState]
    solution: Table[Block]
    """The forces of each lane after its last sweep."""
    solution_entries: Table[Real]
    """A view of `solution`, with an entry for each packed row."""
    couplings: Table[_Square]
    """Aᵢⱼ / Aᵢᵢ, as a row-major matrix of blocks."""
    responses: Table[Block]
    """Z D⁻¹, laid out as `ConstraintRows.packed`."""
    inverse_root_inertia: Table[Real]
    """The floating body's 6 × 6 block of D⁻¹."""
    cost: Real


def make_solver(mj_model: mujoco.MjModel, rows: StructInstance) -> StructInstance:
    """Return a `PgsSolver` with the capacity of `rows`. Pages that are never written use no physical memory."""
    max_blocks = len(rows["packed"]) // rows["column_count"]
    return StructInstance(
        PgsSolver,
        min_improvement=mj_model.opt.tolerance * mj_model.stat.meaninertia * mj_model.nv,
        blocks=allocate_table(BlockState, max_blocks),
        solution=(solution := allocate_table(Block, max_blocks)),
        solution_entries=solution,
        couplings=allocate_table(_Square, max_blocks**2),
        inverse_root_inertia=allocate_table(Real, ROOT_DOF_COUNT**2),
        responses=allocate_table(Block, len(rows["packed"])),
    )


@formula
def _invert_root_inertia(solver: PgsSolver, cost: QuadraticCost) -> None:
    """Invert by Gauss-Jordan elimination, in its symmetric form, which negates the result."""
    entries = unpack_symmetric(cost.stiffness.read(0, 21))
    for pivot in range(ROOT_DOF_COUNT):
        column, inverse_pivot = entries[pivot].copy(), 1 / entries[pivot, pivot]
        entries = unpack_symmetric(add_outer_product(entries[_TRIANGLE], -inverse_pivot * column, column))
        entries[pivot] = entries[:, pivot] = inverse_pivot * column
        entries[pivot, pivot] = -inverse_pivot
    solver.inverse_root_inertia.write(0, -entries.ravel())


@formula
def _initialize_block(block: BlockState, packed: Table[Block], start: int) -> None:
    weight = packed[start + WEIGHT]
    block.force = [maximum(value, 0.0) for value in -weight * packed[start + WARM_RESIDUAL]]
    block.target = -packed[start + FREE_RESIDUAL]
    block.diagonal = [where(value > 0, 1 / value, 1.0) for value in weight]  # A padding row has no weight.


@formula
def _multiply_root_forces(solver: PgsSolver, packed: Table[Block], start: int, inverse_row: int) -> Block:
    return solver.inverse_root_inertia.read(inverse_row, ROOT_DOF_COUNT) @ packed.read(start, ROOT_DOF_COUNT)


@inlined
def _compute_responses(model: Model, data: Data, rows: ConstraintRows, solver: PgsSolver, index: int) -> None:
    start = index * rows.column_count + FORCES
    for dof in range(ROOT_DOF_COUNT):
        solver.responses[start + dof] = _multiply_root_forces(solver, rows.packed, start, dof * ROOT_DOF_COUNT)
    for dof in range(ROOT_DOF_COUNT, model.trees[0].end_dof):
        solver.responses[start + dof] = rows.packed[start + dof] * data.dofs[dof].inverse_pivot


@formula
def _make_zero_square() -> _Square:
    return np.zeros((BLOCK_SIZE, BLOCK_SIZE))


@formula
def _add_lower_product(total: _Square, first: Block, second: Block) -> _Square:
    return total + np.tril(np.outer(first, second))


@formula
def _add_upper_product(total: _Square, first: Block, second: Block) -> _Square:
    return total + np.triu(np.outer(first, second), 1)


@formula
def _mirror_lower_triangle(square: _Square) -> _Square:
    return np.tril(square) + np.tril(square, -1).T


@formula
def _set_diagonal(block: BlockState, square: _Square) -> None:
    block.diagonal += square.diagonal()
    block.inverse_diagonal = 1 / block.diagonal
    block.target *= block.inverse_diagonal


@formula
def _scale_rows(block: BlockState, square: _Square) -> _Square:
    return block.inverse_diagonal[:, None] * square


@formula
def _transpose_square(square: _Square) -> _Square:
    return square.T


@inlined
def _compute_couplings(rows: ConstraintRows, solver: PgsSolver, index: int) -> None:
    """Compute the entries of A between a block and itself or an earlier one."""
    block, start = solver.blocks[index], index * rows.column_count
    packed, responses = rows.packed, solver.responses
    for other in range(index, -1, -1):
        square, other_start = _make_zero_square(), other * rows.column_count
        # One triangle at a time, because all 16 sums would not fit in the registers of AVX2.
        for column in range(FORCES, rows.column_count):
            square = _add_lower_product(square, packed[start + column], responses[other_start + column])
        if other == index:
            square = _mirror_lower_triangle(square)
            _set_diagonal(block, square)
        else:
            for column in range(FORCES, rows.column_count):
                square = _add_upper_product(square, packed[start + column], responses[other_start + column])
            solver.couplings[other * rows.block_count + index] = _scale_rows(
                solver.blocks[other], _transpose_square(square)
            )
        solver.couplings[index * rows.block_count + other] = _scale_rows(block, square)


@formula
def _subtract_coupled_forces(target: Block, coupling: _Square, force: Block) -> Block:
    # Column by column, so that only the last operation waits for the most recent force.
    for column in range(BLOCK_SIZE):
        target = target - coupling[:, column] * force[column]
    return target


@inlined
def _compute_target(solver: PgsSolver, index: int, block_count: int) -> Block:
    """Return a block's `target` minus the effect of the other blocks' forces, of which the most recent come last."""
    target = solver.blocks[index].target
    for position in range(index + 1, index + block_count):
        other = position if position < block_count else position - block_count
        coupling = solver.couplings[index * block_count + other]
        target = _subtract_coupled_forces(target, coupling, solver.blocks[other].force)
    return target


@formula
def _add_block_cost(solver: PgsSolver, block: BlockState, coupling: _Square, target: Block) -> None:
    force, off_diagonal = block.force, coupling * (1 - np.eye(BLOCK_SIZE))
    solver.cost += (0.5 * block.diagonal * force) @ (force + off_diagonal @ force - target - block.target)


@formula
def _reject_warm_start(solver: PgsSolver, block: BlockState) -> None:
    """Zero the forces in the lanes where that has the lower cost."""
    block.force = where(solver.cost > 0, 0.0, block.force)


@formula
def _update_block(solver: PgsSolver, block: BlockState, coupling: _Square, target: Block) -> None:
    """Minimize over each force of `block` in turn, and add the change of the cost to `solver.cost`."""
    previous_force, force = block.force, block.force
    for row in range(BLOCK_SIZE):
        for column in (*range(row + 1, BLOCK_SIZE), *range(row)):
            target[row] -= coupling[row, column] * force[column]
        force[row] = maximum(target[row], 0.0)
    block.force, change = force, force - previous_force
    solver.cost += (block.diagonal * change) @ (0.5 * change + (previous_force - target))


@formula
def _is_improving(solver: PgsSolver) -> LaneMask:
    return solver.cost <= -solver.min_improvement


@formula
def _select_forces(lane_mask: LaneMask, if_true: Block, if_false: Block) -> Block:
    return where(lane_mask, if_true, if_false)


@helper
def _run_sweeps(model: Model, data: Data, solver: PgsSolver, block_count: int) -> None:
    """Compute `solver.solution`. A lane that has stopped is swept with the others, but its solution is not updated."""
    solver.cost = 0.0
    for index in range(block_count):
        target = _compute_target(solver, index, block_count)
        _add_block_cost(solver, solver.blocks[index], solver.couplings[index * block_count + index], target)
    for index in range(block_count):
        _reject_warm_start(solver, solver.blocks[index])
        solver.solution[index] = 0.0
    is_iterating = data.awake[0]
    for remaining_count in range(model.max_iterations - 1, -1, -1):
        solver.cost = 0.0
        for index in range(block_count):
            target = _compute_target(solver, index, block_count)
            _update_block(solver, solver.blocks[index], solver.couplings[index * block_count + index], target)
        if remaining_count == 0 or to_bits(is_iterating) & ~to_bits(_is_improving(solver)):
            for index in range(block_count):
                solver.solution[index] = _select_forces(
                    is_iterating, solver.blocks[index].force, solver.solution[index]
                )
            is_iterating = is_iterating & _is_improving(solver)
            if not to_bits(is_iterating):
                break


@formula
def _add_root_response(root: BodyState, solver: PgsSolver, start: int, forces: Block) -> None:
    root.acceleration_change += solver.responses.read(start, ROOT_DOF_COUNT) @ forces


@inlined
def _apply_solution(model: Model, data: Data, rows: ConstraintRows, solver: PgsSolver) -> None:
    """Add the row forces to the results of the inward pass. No cost is modified, so only the outward pass runs."""
    for index in range(rows.block_count):
        start, forces = index * rows.column_count + FORCES, solver.solution[index]
        _add_root_response(data.bodies[_ROOT], solver, start, forces)
        for dof in range(ROOT_DOF_COUNT, model.trees[0].end_dof):
            data.dofs[dof].force += rows.packed[start + dof] @ forces
    articulated.minimize_cost(model, data)


@helper
def solve_constraints(model: Model, data: Data, rows: ConstraintRows, solver: PgsSolver) -> None:
    """Compute `qacc`, warm-started from its previous value, after `make_rows`."""
    if rows.block_count:
        _invert_root_inertia(
            solver, data.subtree_costs[_ROOT] if model.bodies[_ROOT].first_child else data.costs[_ROOT]
        )
        for index in range(rows.block_count):
            _initialize_block(solver.blocks[index], rows.packed, index * rows.column_count)
            _compute_responses(model, data, rows, solver, index)
            _compute_couplings(rows, solver, index)
        _run_sweeps(model, data, solver, rows.block_count)
        _apply_solution(model, data, rows, solver)
    articulated.convert_floating_dofs(model, data)
    for dof in range(model.trees[0].end_dof):
        data.qacc[dof] += data.direction[dof]
