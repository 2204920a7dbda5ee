import pytest
from reference_states import compile_model, make_robot_xml

from cpid.core.errors import UserError
from cpid.physics.simulator import Simulator

UNSUPPORTED_MODELS = {
    "tendons": {"extra_xml": '<tendon><fixed><joint joint="hip" coef="1"/></fixed></tendon>'},
    "elliptic friction cones": {"options": 'cone="elliptic"'},
    "implicit integrators": {"options": 'integrator="implicitfast"'},
    "the PGS solver": {"options": 'solver="PGS"'},
    "the CG solver": {"options": 'solver="CG"'},
    ": iterations=0": {"options": 'iterations="0"'},
    ": iterations=5": {"options": 'iterations="5"'},
    "ls_iterations=2": {"options": 'ls_iterations="2"'},
    ": tolerance=0.01": {"options": 'tolerance=".01"'},
    "ls_tolerance=100": {"options": 'ls_tolerance="100"'},
    "zero width": {"bodies": make_robot_xml('solimplimit=".5 .9 1e-20"')},
    "contact sensors on a pair of geoms with no relative motion": {
        "bodies": make_robot_xml() + '<geom name="a" size="1"/><body name="post"><geom name="b" size="1"/></body>',
        "extra_xml": '<contact><pair geom1="a" geom2="b"/></contact>'
        '<sensor><contact subtree1="post" body2="world" data="found"/></sensor>',
    },
    "sliding friction below": {"bodies": make_robot_xml(), "extra_xml": '<default><geom friction="0"/></default>'},
    "wind": {"options": 'wind="1 0 0"'},
    "dry friction in joints": {"bodies": make_robot_xml('frictionloss="1"')},
    "mjGEOM_ELLIPSOID geoms": {"bodies": make_robot_xml() + '<geom type="ellipsoid" size="1 2 3"/>'},
    "planes other than the floor": {"bodies": make_robot_xml() + '<geom type="plane" size="1 1 1" pos="0 0 -1"/>'},
    "actuator dynamics": {"extra_xml": '<actuator><general joint="hip" dyntype="filter"/></actuator>'},
    "mjEQ_CONNECT equalities": {"extra_xml": '<equality><connect body1="trunk" anchor="0 0 0"/></equality>'},
    "mjSENS_RANGEFINDER sensors": {"extra_xml": '<sensor><rangefinder site="eye"/></sensor>'},
}


@pytest.mark.parametrize("feature", UNSUPPORTED_MODELS)
def test_unsupported_feature_is_rejected_by_name(feature):
    with pytest.raises(UserError, match=feature):
        Simulator(compile_model(**{"bodies": make_robot_xml()} | UNSUPPORTED_MODELS[feature]), 1, 1)
