import mujoco
import numpy as np
import pytest
from reference_states import (
    FLOOR,
    NO_COLLISIONS,
    assert_close,
    compile_model,
    iterate_reference_states,
    make_random_simulator,
    make_reference_data,
    make_robot_xml,
)

CUBE = '<body pos="{} 0 .2"><freejoint/><geom type="box" size=".1 .1 .1" density="{}"/></body>'
PILE = FLOOR + make_robot_xml('range="5 15"') + CUBE.format(0.2, 1000) + CUBE.format(0, 1) + CUBE.format(0.1, 30)
LINK = '<body pos=".1 0 0" euler="40 0 20"><joint name="joint{}" axis="0 1 0"/><geom type="capsule" size=".02 .05"/>'


@pytest.mark.parametrize("condim", [1, 3, 6])
def test_pile_accelerations_match_mujoco(condim):
    model, body_pairs = compile_model(PILE, f'<default><geom condim="{condim}"/></default>'), 0
    for simulator, lane, expected_data in iterate_reference_states(model, group_count=10, position_std=0.1):
        assert_close(simulator.qacc[lane], expected_data.qacc, 1e-8)
        body_pairs = max(body_pairs, simulator.data["body_pair_count"])
    assert body_pairs >= 4


@pytest.mark.parametrize("attributes", ['armature=".1"', 'damping="2"'])
@pytest.mark.parametrize("modified_joint_count", [1, 4])
def test_pile_steps_match_mujoco_with_armature_or_damping_on_free_joints(attributes, modified_joint_count):
    model = compile_model(PILE.replace("<freejoint/>", f'<joint type="free" {attributes}/>', modified_joint_count))
    simulator = make_random_simulator(model, 9, substeps=3, position_std=0.1)
    references = [make_reference_data(simulator, world) for world in range(9)]
    simulator.step(np.arange(9))
    for world, expected_data in enumerate(references):
        mujoco.mj_step(model, expected_data, 3)
        assert_close(simulator.qvel[world], expected_data.qvel, 1e-8)


def test_loop_in_a_long_chain_matches_mujoco():
    chain = "".join(map(LINK.format, range(20))) + "</body>" * 20
    model = compile_model(chain, f'{NO_COLLISIONS}<equality><joint joint1="joint2" joint2="joint17"/></equality>')
    for simulator, lane, expected_data in iterate_reference_states(model):
        assert simulator.data["matrix_dof_count"] == 18
        assert_close(simulator.qacc[lane], expected_data.qacc, 1e-9)


def test_line_search_converges_where_full_steps_cycle():
    model, worlds = compile_model(PILE, '<default><geom friction=".05"/></default>'), np.arange(300)
    searching, undamped = (make_random_simulator(model, len(worlds), position_std=0.1) for _ in range(2))
    undamped.data.record["full_step_count"] = model.opt.iterations
    searching.forward(worlds), undamped.forward(worlds)
    cycling_worlds = np.flatnonzero(abs(searching.qacc - undamped.qacc).max(axis=1) > 1e-3)
    assert len(cycling_worlds) > 20
    for world in cycling_worlds:
        assert_close(searching.qacc[world], make_reference_data(searching, world).qacc, 1e-8)
