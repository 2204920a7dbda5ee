"""Rejects, by name, each MuJoCo feature that the solver does not support."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np
from mujoco import mjtBias, mjtDisableBit, mjtDyn, mjtEq, mjtGain, mjtIntegrator, mjtJoint, mjtObj, mjtSolver, mjtTrn

from cpid.core.errors import UserError
from cpid.physics import sensors
from cpid.physics.model import BOX, CAPSULE, CYLINDER, HINGE, MESH, PLANE, SLIDE, SPHERE

# These flags do not affect the result, or affect only the collision functions that MuJoCo runs.
_SUPPORTED_FLAGS = ("WARMSTART", "MIDPHASE", "ISLAND", "AUTORESET", "NATIVECCD", "MULTICCD")
_UNSUPPORTED_FIELDS = {
    "tendons": "ntendon",
    "flexes": "nflex",
    "plugins": "nplugin",
    "actuators with a state": "na",
    "delays": "nhistory",
    "dry friction in joints": "dof_frictionloss",
    "polynomial damping": "dof_dampingpoly",
    "polynomial springs": "jnt_stiffnesspoly",
    "plastic springs": "jnt_springyield",
    "limits on a joint's total actuator force": "jnt_actfrclimited",
    "gravity compensation": "body_gravcomp",
    "contact gaps": "geom_gap pair_gap",
    "geom priorities": "geom_priority",
    "adhesion": "geom_adhesion pair_adhesion",
    "moving surfaces": "geom_surfacevel",
    "the ellipsoid fluid model": "geom_fluid",
    "actuator damping or armature": "actuator_damping actuator_dampingpoly actuator_armature",
    "sensor cutoffs": "sensor_cutoff",
}
_UNSUPPORTED_OPTIONS = {
    "elliptic friction cones": "cone",
    "the no-slip solver": "noslip_iterations",
    "wind": "wind",
    "optional features (enableflags)": "enableflags",
    "disabled actuator groups": "disableactuator",
    "other rules for mixing friction": "fricmix",
    "other rules for mixing softness": "solmix",
}
# `solver.py` always converges, so it cannot reproduce a step where MuJoCo's stops early. On piles of bodies, MuJoCo's
# Newton solver needs up to 10 iterations with 4 line search steps each; the minimums leave room for larger models.
_MIN_SOLVER_OPTIONS = {"iterations": 50, "ls_iterations": 20}
_MAX_SOLVER_OPTIONS = {"tolerance": 1e-8, "ls_tolerance": 0.1}


def check_support(model: mujoco.MjModel, solver: str) -> None:
    """Raise a `UserError` that lists every feature of `model` that is unsupported with `solver`, Newton or PGS."""
    class_name, check_solver = ("PgsSimulator", _check_pgs) if solver == "PGS" else ("Simulator", _check_newton)
    checks = [_check_options, check_solver, _check_joints, _check_geoms]
    checks += [_check_actuators, _check_equalities, _check_sensors]
    unsupported = [feature for check in checks for feature, is_used in check(model) if np.any(is_used)]
    unsupported += [
        name
        for name, fields in _UNSUPPORTED_FIELDS.items()
        if any(np.any(getattr(model, field)) for field in fields.split())
    ]
    if unsupported:
        raise UserError(f"{class_name} does not support: {', '.join(dict.fromkeys(unsupported))}")


type _FeatureChecks = Iterator[tuple[str, Any]]


def _check_options(model: mujoco.MjModel) -> _FeatureChecks:
    options = model.opt
    yield from ((feature, getattr(options, field)) for feature, field in _UNSUPPORTED_OPTIONS.items())
    yield "implicit integrators", options.integrator not in (mjtIntegrator.mjINT_EULER, mjtIntegrator.mjINT_RK4)
    yield "impratio", options.impratio != 1
    yield "models without joints", model.nv == 0
    for name, flag in mjtDisableBit.__members__.items():
        if name.startswith("mjDSBL_") and name.removeprefix("mjDSBL_") not in _SUPPORTED_FLAGS:
            yield f"the flag {name}", options.disableflags & flag.value
    for solimp in (model.geom_solimp, model.pair_solimp, model.jnt_solimp, model.eq_solimp):
        yield "solimp with a power other than 2, or zero width", (solimp[:, 4] != 2) | (solimp[:, 2] <= mujoco.mjMINVAL)
    for solref in (model.geom_solref, model.pair_solref, model.jnt_solref, model.eq_solref):
        yield "negative solref", solref <= 0


def _check_newton(model: mujoco.MjModel) -> _FeatureChecks:
    options = model.opt
    for solver in ("PGS", "CG"):
        is_selected = options.solver == getattr(mjtSolver, f"mjSOL_{solver}")
        yield f"the {solver} solver, which stops before it converges", is_selected
    for option, minimum in _MIN_SOLVER_OPTIONS.items():
        value = getattr(options, option)
        yield f"{option}={value}, at which MuJoCo may not converge (use at least {minimum})", value < minimum
    for option, maximum in _MAX_SOLVER_OPTIONS.items():
        value = getattr(options, option)
        yield f"{option}={value:g}, at which MuJoCo may not converge (use at most {maximum:g})", value > maximum


def _check_pgs(model: mujoco.MjModel) -> _FeatureChecks:
    """PGS depends on the order of MuJoCo's rows, which `pgs_rows.py` reproduces only for Humanoid's features."""
    options, is_floor = model.opt, model.geom_type == PLANE
    yield "solvers other than PGS", options.solver != mjtSolver.mjSOL_PGS
    yield "iterations=0", options.iterations < 1
    yield "the flag mjDSBL_WARMSTART", options.disableflags & mjtDisableBit.mjDSBL_WARMSTART.value
    yield "integrators other than RK4", options.integrator != mjtIntegrator.mjINT_RK4
    yield "several kinematic trees, or static bodies", model.ntree > 1 or (model.body_treeid[1:] < 0).any()
    is_root_free = mjtJoint.mjJNT_FREE.value in model.jnt_type[:1]
    yield "a root without a free joint", not is_root_free
    yield "armature or damping on a free joint", is_root_free and np.r_[model.dof_armature[:6], model.dof_damping[:6]]
    yield "geoms other than spheres, capsules and the floor", ~np.isin(model.geom_type, (PLANE, SPHERE, CAPSULE))
    yield "condim above 3 on the floor, or above 1 on other geoms", model.geom_condim > np.where(is_floor, 3, 1)
    yield "explicit contact pairs", model.npair
    yield "equalities", model.neq
    yield "sensors", model.nsensor
    yield "actuators that are not on joints", model.actuator_trntype != mjtTrn.mjTRN_JOINT.value


def _check_joints(model: mujoco.MjModel) -> _FeatureChecks:
    is_multi_dof, limited = ~np.isin(model.jnt_type, (SLIDE, HINGE)), model.jnt_limited.astype(bool)
    yield "limits on ball joints", is_multi_dof & limited
    yield "springs on ball or free joints", is_multi_dof & (model.jnt_stiffness != 0)
    yield "a joint range within its margins", limited & (np.ptp(model.jnt_range, axis=1) < 2 * model.jnt_margin)


def _check_geoms(model: mujoco.MjModel) -> _FeatureChecks:
    for geom in range(model.ngeom):
        kind = model.geom_type[geom]
        yield f"{mujoco.mjtGeom(kind).name} geoms", kind not in (PLANE, SPHERE, CAPSULE, CYLINDER, BOX, MESH)
        can_collide = model.geom_contype[geom] or model.geom_conaffinity[geom] or model.npair
        is_displaced = model.geom_bodyid[geom] or model.geom_pos[geom, 2] or model.geom_quat[geom, 1:].any()
        yield "planes other than the floor at z = 0", kind == PLANE and is_displaced and can_collide
    yield "condim 4", (model.geom_condim == 4).any() or (model.pair_dim == 4).any()


def _check_actuators(model: mujoco.MjModel) -> _FeatureChecks:
    yield "actuators with several controls", model.actuator_ctrlnum != 1
    yield "actuator dynamics", model.actuator_dyntype != mjtDyn.mjDYN_NONE.value
    yield "variable actuator gains", model.actuator_gaintype != mjtGain.mjGAIN_FIXED.value
    yield "actuator biases that are not affine", model.actuator_biastype > mjtBias.mjBIAS_AFFINE.value
    for kind, (target, reference), bias in zip(
        model.actuator_trntype, model.actuator_trnid, model.actuator_biastype, strict=True
    ):
        if kind == mjtTrn.mjTRN_JOINT:
            yield "actuators on ball or free joints", model.jnt_type[target] not in (SLIDE, HINGE)
        else:
            yield f"{mjtTrn(kind).name} transmissions", kind != mjtTrn.mjTRN_SITE
            yield "servos at sites", reference >= 0 or bias


def _check_equalities(model: mujoco.MjModel) -> _FeatureChecks:
    yield "inactive equalities", model.eq_active0 == 0
    for index, (kind, values) in enumerate(zip(model.eq_type, model.eq_data, strict=True)):
        first, second = model.eq_obj1id[index], model.eq_obj2id[index]
        if kind == mjtEq.mjEQ_JOINT:
            is_outside_first_tree = second < 0 or model.dof_treeid[model.jnt_dofadr[[first, second]]].any()
            yield (
                "joint equalities other than linear ones within the first tree",
                is_outside_first_tree or values[2:5].any(),
            )
        elif kind == mjtEq.mjEQ_WELD:
            is_mocap_weld = model.eq_objtype[index] == mjtObj.mjOBJ_BODY and model.body_mocapid[first] >= 0
            is_supported = (
                is_mocap_weld and model.body_jntnum[second] and values.tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0]
            )
            yield "welds other than of a jointed body to a mocap body with no relative pose", not is_supported
        else:
            yield f"{mjtEq(kind).name} equalities", True


def _check_sensors(model: mujoco.MjModel) -> _FeatureChecks:
    count_parameters = [1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value, 0, 1]
    for index, kind in enumerate(model.sensor_type):
        name, target = mujoco.mjtSensor(kind).name, model.sensor_objtype[index]
        if kind == sensors.CONTACT:
            is_subtree_and_body = target == mjtObj.mjOBJ_XBODY and model.sensor_reftype[index] == mjtObj.mjOBJ_BODY
            is_supported = is_subtree_and_body and model.sensor_intprm[index].tolist() == count_parameters
            yield "contact sensors that do more than count between a subtree and a body", not is_supported
        elif kind == sensors.TOUCH:
            yield "touch sensors that are not spheres", model.site_type[model.sensor_objid[index]] != SPHERE
        elif kind in sensors.SITE_SENSORS:
            yield f"{name} sensors away from sites", target != mjtObj.mjOBJ_SITE or model.sensor_refid[index] >= 0
        else:
            yield f"{name} sensors", kind not in sensors.QPOS_SENSORS | sensors.QVEL_SENSORS
