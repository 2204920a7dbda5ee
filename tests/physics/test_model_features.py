"""MJCF features whose rules are easy to get wrong, each stepped from random states beside MuJoCo."""

import mujoco
import numpy as np
import pytest
from reference_states import assert_close, compile_model, make_random_simulator, make_reference_data, make_robot_xml

FLOOR = '<geom name="floor" type="plane" size="1 1 1"/>'
SIZES = {"sphere": ".15", "capsule": ".1 .15", "cylinder": ".2 .06", "box": ".2 .15 .1"}
ANISOTROPIC = 'friction="1 .2 .05 .1 .01" condim="6"'
OBSTACLE = '<geom name="obstacle" size=".1" pos="0 0 -.1"/>'
PENDULUM = '<body><joint axis="0 1 0"/><geom name="bob" pos=".05 0 0" size=".1"/></body>'


def make_free_body(shape):
    return f'<body pos="0 0 .1"><freejoint/><geom name="{shape}" type="{shape}" size="{SIZES[shape]}"/></body>'


def make_pairs(first, second, *attribute_lists):
    pairs = "".join(f'<pair geom1="{first}" geom2="{second}" {attributes}/>' for attributes in attribute_lists)
    return f"<contact>{pairs}</contact>"


MODELS = {
    **{
        f"anisotropic floor friction on a {shape}": (
            FLOOR + make_free_body(shape),
            make_pairs("floor", shape, ANISOTROPIC),
        )
        for shape in SIZES
    },
    "anisotropic friction between bodies": (
        make_free_body("box") + make_free_body("sphere"),
        make_pairs("box", "sphere", ANISOTROPIC),
    ),
    "two pairs with the floor": (FLOOR + make_free_body("box"), make_pairs("floor", "box", "", ANISOTROPIC)),
    "two pairs between bodies": (
        make_free_body("sphere") + make_free_body("box"),
        make_pairs("sphere", "box", "", 'friction=".1 .1 0 0 0"'),
    ),
    "child of a mocap body": (f'<body mocap="true">{OBSTACLE}{PENDULUM}</body>',),
    "grandchild of a mocap body": (f'<body mocap="true">{OBSTACLE}<body>{PENDULUM}</body></body>',),
    "explicit pair with a mocap parent": (
        f'<body mocap="true">{OBSTACLE}{PENDULUM}</body>',
        make_pairs("obstacle", "bob", ""),
    ),
    "child of a static body": (f"<body>{OBSTACLE}{PENDULUM}</body>",),
    "negative damping": (make_robot_xml('damping="-.05"'),),
    "negative fluid density": (make_robot_xml(), "", 'density="-100" viscosity=".1"'),
    "negative fluid viscosity": (make_robot_xml(), "", 'density="100" viscosity="-.1"'),
    "minimum solver iterations": (
        FLOOR + make_robot_xml() + make_free_body("box"),
        "",
        'iterations="50" ls_iterations="20"',
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_steps_match_mujoco(name):
    model, world_count = compile_model(*MODELS[name]), 16
    simulator = make_random_simulator(model, world_count, substeps=2, position_std=0.08)
    references = [make_reference_data(simulator, world) for world in range(world_count)]
    simulator.step(np.arange(world_count))
    for world, expected in enumerate(references):
        mujoco.mj_step(model, expected, 2)
        assert_close(simulator.qvel[world], expected.qvel, 1e-8)
