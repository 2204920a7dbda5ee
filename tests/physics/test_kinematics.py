import mujoco
import numpy as np
from reference_states import (
    NO_COLLISIONS,
    assert_close,
    compile_model,
    get_mj_body_ids,
    iterate_reference_states,
    make_robot_xml,
)

MODEL = compile_model(make_robot_xml(), NO_COLLISIONS)


def test_poses_match_mujoco_at_large_angles():
    body_ids = get_mj_body_ids(MODEL)
    for simulator, lane, expected_data in iterate_reference_states(MODEL, position_std=20):
        bodies, geoms = simulator.data["bodies"], simulator.model["geoms"]["mj_geom_id"]
        assert_close(bodies["position"][..., lane], expected_data.xpos[body_ids])
        assert_close(bodies["rotation"][..., lane].reshape(-1, 9), expected_data.xmat[body_ids])
        assert_close(simulator.data["geoms"]["center"][..., lane], expected_data.geom_xpos[geoms])


def test_dof_motions_match_mujoco_jacobian():
    for simulator, lane, expected_data in iterate_reference_states(MODEL):
        for joint in ("knee", "tail"):
            jacobian, origin = np.zeros((6, MODEL.nv)), simulator.origin[lane]
            mujoco.mj_jac(MODEL, expected_data, jacobian[3:], jacobian[:3], origin, MODEL.joint(joint).bodyid[0])
            moving = jacobian.any(axis=0)
            assert moving.sum() == 9
            assert_close(simulator.data["dofs"]["motion"][moving, :, lane], jacobian.T[moving])
