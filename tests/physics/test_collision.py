import ctypes
from itertools import combinations_with_replacement

import numpy as np
import pytest
from reference_states import (
    FLOOR,
    assert_close,
    compile_model,
    get_lane_contacts,
    iterate_reference_states,
    make_random_simulator,
    make_reference_data,
    make_robot_xml,
)

from cpid.physics.simulator import Simulator

SHAPES = {"sphere": ".15", "capsule": ".1 .15", "cylinder": ".2 .06", "box": ".2 .15 .1"}


def make_free_body(shape, height):
    return f'<body pos="0 0 {height}"><freejoint/><geom type="{shape}" size="{SHAPES[shape]}" margin=".01"/></body>'


MODELS = {f"floor-{shape}": FLOOR + make_free_body(shape, 0.1) for shape in SHAPES}
MODELS |= {
    f"{first}-{second}": make_free_body(second, 0) + make_free_body(first, 0.2)
    for first, second in combinations_with_replacement(SHAPES, 2)
}
MODELS["self-collision"] = make_robot_xml().replace('.2 0 0" euler="0 0 20', '.2 0 0" euler="0 0 170')


@pytest.mark.parametrize("name", MODELS)
def test_contacts_match_mujoco(name):
    contact_count = 0  # MuJoCo searches for some contacts to within 1e-6, which is why they agree no better.
    for simulator, lane, expected_data in iterate_reference_states(compile_model(MODELS[name]), group_count=10):
        actual = get_lane_contacts(simulator, lane)
        assert len(actual) == expected_data.ncon
        points = actual["point"][..., lane] + simulator.origin[lane]
        for contact in expected_data.contact:
            nearest = abs(points - contact.pos).sum(axis=1).argmin()
            assert_close(points[nearest], contact.pos, 1e-6)
            assert_close(actual["distance"][nearest, lane], contact.dist, 1e-6)
            # Either sign of an axis makes the same pyramid, and the floor's two tangents may swap.
            overlaps = abs(actual["axes"][nearest, ..., lane] @ contact.frame.reshape(3, 3).T)
            assert_close(np.r_[overlaps[0, 0], overlaps.max(axis=1)], np.ones(4), 1e-6)
        contact_count += expected_data.ncon
    assert contact_count >= 5


@pytest.mark.parametrize("name", ["cylinder-box", "box-cylinder"])
def test_cylinder_box_contacts_match_mujoco_without_calling_it(name):
    first, second = name.split("-")
    simulator = make_random_simulator(compile_model(make_free_body(first, 0) + make_free_body(second, 0.25)), 300)
    no_contacts = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    simulator.model["pairs"]["function"] = ctypes.cast(no_contacts, ctypes.c_void_p).value
    errors = []
    for world in range(300):
        simulator.forward(np.array([world]))
        actual, expected_contacts = get_lane_contacts(simulator, 0), make_reference_data(simulator, world).contact
        assert len(actual) == len(expected_contacts)
        for contact, expected in zip(actual, expected_contacts, strict=True):
            normal = contact["axes"][0, :, 0] * (1 if first == "cylinder" else -1)
            values = np.r_[contact["distance"][0], contact["point"][:, 0] + simulator.origin[world], normal]
            errors.append(abs(values - np.r_[expected.dist, expected.pos, expected.frame[:3]]).max())
    assert 50 < len(errors) < 250
    assert np.median(errors) < 1e-12
    assert max(errors) < 1e-6


@pytest.mark.parametrize(("height", "options"), [(0, ""), (0.15, ""), (0.15, 'ccd_iterations="1"')])
def test_degenerate_and_unconverged_cylinder_box_contacts_match_mujoco(height, options):
    simulator = Simulator(
        compile_model(make_free_body("box", 0) + make_free_body("cylinder", height), "", options), 1, 1
    )
    if options:
        simulator.qpos[0, 7:] = 0.3, 0.1, 0.05, 0.8, 0.6, 0, 0
    simulator.forward(np.arange(1))
    (actual,), (expected,) = get_lane_contacts(simulator, 0), make_reference_data(simulator, 0).contact
    assert_close(actual["distance"][0], expected.dist)
    assert_close(actual["point"][:, 0] + simulator.origin[0], expected.pos)
