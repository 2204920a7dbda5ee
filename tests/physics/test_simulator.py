import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from reference_states import (
    FLOOR,
    assert_close,
    assert_divergence_is_isolated,
    compile_model,
    make_random_simulator,
    make_reference_data,
    make_robot_xml,
)

from cpid.physics.lanes import WIDTH, get_lane_count
from cpid.physics.simulator import Simulator

CUBE = '<body pos=".1 0 .2"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
CYLINDER = '<body pos=".1 0 .2"><freejoint/><geom type="cylinder" size=".1 .1"/></body>'
PILE_MODEL = compile_model(
    FLOOR + make_robot_xml('range="5 15" damping="1"') + 2 * CUBE, '<sensor><touch site="toe"/></sensor>'
)
WORLD_INDICES = np.arange(23)


def make_pile_simulator(model=PILE_MODEL):
    simulator = make_random_simulator(model, len(WORLD_INDICES), substeps=15)
    simulator.awake_trees[:] = 1 + WORLD_INDICES % 3
    return simulator


@pytest.mark.parametrize("full_step_count", [1, 8])
@pytest.mark.parametrize("has_cylinder", [False, True])
def test_results_are_independent_of_grouping(has_cylinder, full_step_count):
    model = compile_model(FLOOR + make_robot_xml() + CYLINDER + CUBE) if has_cylinder else PILE_MODEL
    batched, shuffled, individual = simulators = [make_pile_simulator(model) for _ in range(3)]
    for simulator in simulators:
        simulator.data.record["full_step_count"] = full_step_count
    batched.step(WORLD_INDICES)
    shuffled.step(np.random.default_rng(0).permutation(WORLD_INDICES))
    for world in WORLD_INDICES:
        individual.step(np.array([world]))
    np.testing.assert_array_equal(batched.rows, individual.rows)
    np.testing.assert_array_equal(shuffled.rows, individual.rows)


def test_worlds_are_grouped_by_their_latest_contacts():
    simulator, worlds = Simulator(compile_model(FLOOR + CUBE), 2 * WIDTH, 1), np.arange(2 * WIDTH)
    simulator.qpos[1::2, 2] = 0.09
    simulator.forward(worlds)
    simulator.forward(worlds)
    np.testing.assert_array_equal(simulator.data["world_indices"], worlds[::2])


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e12, 1e200])
@pytest.mark.parametrize("field", ["qpos", "qvel"])
def test_divergence_is_flagged_and_isolated(field, invalid_value):
    assert_divergence_is_isolated(make_pile_simulator, WORLD_INDICES, field, invalid_value)


def test_sleeping_tree_neither_moves_nor_collides():
    pile = make_pile_simulator()
    robot_only = make_random_simulator(
        compile_model(FLOOR + make_robot_xml('range="5 15" damping="1"')), len(WORLD_INDICES), substeps=15
    )
    positions, speeds, before = robot_only.mj_model.nq, robot_only.mj_model.nv, pile.qpos.copy()
    robot_only.qpos[:], robot_only.qvel[:] = pile.qpos[:, :positions], pile.qvel[:, :speeds]
    pile.step(WORLD_INDICES), robot_only.step(WORLD_INDICES)
    is_robot_only = pile.awake_trees == 1
    assert_close(pile.qvel[is_robot_only, :speeds], robot_only.qvel[is_robot_only], 1e-9)
    np.testing.assert_array_equal(pile.qpos[is_robot_only, positions:], before[is_robot_only, positions:])
    assert abs(pile.qvel[~is_robot_only, :speeds] - robot_only.qvel[~is_robot_only]).max() > 0.1


def test_zero_distance_contact_uses_mujoco_accelerations():
    simulator = make_random_simulator(compile_model(FLOOR + CUBE), 2)
    simulator.qpos[:], simulator.qvel[:] = [0, 0, np.nextafter(0.1, 0), 1, 0, 0, 0], [0, 0, -1, 0, 0, 0]
    simulator.has_zero_distance_contact[0], expected_data = True, make_reference_data(simulator, 0)
    simulator.step(np.arange(2))
    assert expected_data.qacc[2] > 0
    assert_close(simulator.qacc[:, 2], np.array([expected_data.qacc[2], -9.81]))
    assert not simulator.has_zero_distance_contact.any()


def test_lane_count_follows_cpu_features():
    cpus = ["+sse2,-avx,-avx512f", "+neon", "+avx,+avx2,-avx512f", "+avx,+avx512f"]
    assert list(map(get_lane_count, cpus)) == [2, 2, 4, 8]


@pytest.mark.slow
def test_two_lane_build_matches_host_build():
    code = (
        "import numpy as np, test_simulator as tests; from cpid.physics.lanes import WIDTH; assert WIDTH == 2\n"
        "simulator = tests.make_pile_simulator(); simulator.step(tests.WORLD_INDICES); np.save('qvel', simulator.qvel)"
    )
    generic_cpu_environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run([sys.executable, "-c", code], env=generic_cpu_environment, check=True)
    simulator = make_pile_simulator()
    simulator.step(WORLD_INDICES)
    assert_close(np.load("qvel.npy"), simulator.qvel, 1e-7)
