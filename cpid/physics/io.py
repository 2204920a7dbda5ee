"""Fills the tables of `model.py` from a compiled MuJoCo model."""

import math

import mujoco
import numpy as np

from cpid.physics import geom_pairs, model, sensors
from cpid.physics.kinematic_tree import KinematicTree, TableRow, make_solver_params
from cpid.physics.structs import StructInstance, make_table
from cpid.physics.support import check_support


def read_model(mj_model: mujoco.MjModel, solver: str = "Newton") -> StructInstance:
    """Return the `Model` tables of `mj_model`, or raise `UserError` if `solver` does not support it."""
    check_support(mj_model, solver)
    tree = KinematicTree(mj_model)
    bodies, geoms = _read_bodies(tree), geom_pairs.read_geoms(tree)
    pairs, pair_groups = geom_pairs.read_pairs(tree, geoms)
    actuators = [_read_actuator(tree, index) for index in range(mj_model.nu)]
    boxes = _read_fluid_boxes(tree)
    joint_equalities, welds = _read_joint_equalities(tree), _read_welds(tree)
    return StructInstance(
        model.Model,
        timestep=mj_model.opt.timestep,
        is_rk4=mj_model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4,
        has_damping=(mj_model.dof_damping > 0).any() and mj_model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER,
        last_damped_tree=mj_model.dof_treeid[mj_model.dof_damping > 0].max(initial=0),
        max_iterations=mj_model.opt.iterations,
        gravity=mj_model.opt.gravity,
        magnetic=mj_model.opt.magnetic,
        first_moving_body=tree.first_moving_body,
        first_moving_geom=sum(geom["frame"]["body"] < tree.first_moving_body for geom in geoms),
        bodies=make_table(model.Body, bodies),
        joints=make_table(model.Joint, tree.joints),
        dofs=make_table(model.Dof, [_read_dof(tree, bodies, index) for index in range(mj_model.nv)]),
        geoms=make_table(model.Geom, geoms),
        pairs=make_table(model.GeomPair, pairs),
        pair_groups=make_table(model.PairGroup, pair_groups),
        trees=make_table(
            model.TreeExtent,
            [_read_tree_extent(tree, tree_index, geoms, pair_groups) for tree_index in range(mj_model.ntree)],
        ),
        qpos0=mj_model.qpos0.copy(),
        actuators=make_table(model.Actuator, actuators),
        actuator_count=len(actuators),
        fluid_boxes=make_table(model.FluidBox, boxes),
        fluid_box_count=len(boxes),
        joint_equalities=make_table(model.JointEquality, joint_equalities),
        joint_equality_count=len(joint_equalities),
        welds=make_table(model.Weld, welds),
        weld_count=len(welds),
        sensors=make_table(model.Sensor, [_read_sensor(tree, index) for index in range(mj_model.nsensor)]),
        sensor_count=mj_model.nsensor,
        sensordata_size=mj_model.nsensordata,
    )


def _read_bodies(tree: KinematicTree) -> list[TableRow]:
    mj_model, bodies = tree.mj_model, [body | {"first_child": 0} for body in tree.bodies]
    for index, body in enumerate(bodies[tree.first_moving_body :], tree.first_moving_body):
        parent, dofs = bodies[body["parent"]], slice(body["first_dof"], body["end_dof"])
        body["next_sibling"], parent["first_child"] = parent["first_child"], index
        is_free = mj_model.jnt_type[mj_model.dof_jntid[dofs.start]] == mujoco.mjtJoint.mjJNT_FREE
        body["is_floating"] = is_free and not (mj_model.dof_armature[dofs].any() or mj_model.dof_damping[dofs].any())
    return bodies


def _read_dof(tree: KinematicTree, bodies: list[TableRow], index: int) -> TableRow:
    mj_model = tree.mj_model
    body = tree.merged_indices[mj_model.dof_bodyid[index]]
    return {
        "parent": mj_model.dof_parentid[index],
        "body": body,
        "component": index - bodies[body]["first_dof"] if bodies[body]["is_floating"] else -1,
        "armature": mj_model.dof_armature[index],
        "damping": mj_model.dof_damping[index],
    }


def _read_tree_extent(
    tree: KinematicTree, tree_index: int, geoms: list[TableRow], pair_groups: list[TableRow]
) -> TableRow:
    end_body = sum(body["tree"] <= tree_index for body in tree.bodies)
    last_body = tree.bodies[end_body - 1]
    last_joint = tree.joints[last_body["end_joint"] - 1]
    return {
        "end_body": end_body,
        "end_joint": last_body["end_joint"],
        "end_dof": last_body["end_dof"],
        "end_qpos": last_joint["qpos_index"] + (4 if last_joint["kind"] == model.BALL else 1),
        "end_geom": sum(geom["frame"]["body"] < end_body for geom in geoms),
        "end_pair_group": sum(pair_group["second_root"] < end_body for pair_group in pair_groups),
    }


def _read_actuator(tree: KinematicTree, index: int) -> TableRow:
    mj_model, unlimited = tree.mj_model, (-math.inf, math.inf)
    target_id = mj_model.actuator_trnid[index, 0]
    is_joint_transmission = mj_model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
    control_range = mj_model.actuator_ctrlrange[index] if mj_model.actuator_ctrllimited[index] else unlimited
    force_range = mj_model.actuator_forcerange[index] if mj_model.actuator_forcelimited[index] else unlimited
    return {
        **(
            {"joint": tree.joint_indices[target_id]}
            if is_joint_transmission
            else {"joint": -1, "site": tree.get_site_frame(target_id)}
        ),
        "gear": mj_model.actuator_gear[index],
        "gain": mj_model.actuator_gainprm[index, 0],
        "bias": mj_model.actuator_biasprm[index, :3] if mj_model.actuator_biastype[index] else 0.0,
        **dict(zip(("min_control", "max_control"), control_range, strict=True)),
        **dict(zip(("min_force", "max_force"), force_range, strict=True)),
    }


def _read_fluid_boxes(tree: KinematicTree) -> list[TableRow]:
    """Return the rows of `Model.fluid_boxes`. MuJoCo models a body as the box with its mass and inertia."""
    mj_model = tree.mj_model
    density = max(mj_model.opt.density, 0.0)
    viscosity = max(mj_model.opt.viscosity, 0.0)
    has_drag = (tree.merged_indices >= tree.first_moving_body) & (mj_model.body_mass >= mujoco.mjMINVAL)
    boxes = []
    for body in np.flatnonzero(has_drag) if density or viscosity else ():
        inertia = mj_model.body_inertia[body]
        sides = np.sqrt(6 * np.maximum(inertia.sum() - 2 * inertia, mujoco.mjMINVAL) / mj_model.body_mass[body])
        first, second, diameter = np.roll(sides, 1), np.roll(sides, 2), sides.mean()
        viscous = viscosity * math.pi * np.repeat([diameter**3, 3 * diameter], 3)
        quadratic = density * np.r_[sides * (first**4 + second**4) / 64, first * second / 2]
        boxes.append({"frame": tree.get_inertial_frame(body), "viscous": viscous, "quadratic": quadratic})
    return boxes


def _read_joint_equalities(tree: KinematicTree) -> list[TableRow]:
    mj_model, joint_equalities = tree.mj_model, []
    for index in np.flatnonzero(mj_model.eq_type == mujoco.mjtEq.mjEQ_JOINT.value):
        joints = [mj_model.eq_obj1id[index], mj_model.eq_obj2id[index]]
        inverse_mass = mj_model.dof_invweight0[mj_model.jnt_dofadr[joints]].sum()
        joint_equalities.append(
            {
                "first": tree.joint_indices[joints[0]],
                "second": tree.joint_indices[joints[1]],
                "offset": mj_model.eq_data[index, 0],
                "ratio": mj_model.eq_data[index, 1],
                "solver_params": make_solver_params(
                    mj_model, mj_model.eq_solref[index], mj_model.eq_solimp[index], inverse_mass
                ),
            }
        )
    return joint_equalities


def _read_welds(tree: KinematicTree) -> list[TableRow]:
    mj_model, welds = tree.mj_model, []
    for index in np.flatnonzero(mj_model.eq_type == mujoco.mjtEq.mjEQ_WELD.value):
        linear_inverse_mass, angular_inverse_mass = mj_model.body_invweight0[mj_model.eq_obj2id[index]]
        welds.append(
            {
                "mocap_body": tree.merged_indices[mj_model.eq_obj1id[index]],
                "body": tree.merged_indices[mj_model.eq_obj2id[index]],
                "solver_params": make_solver_params(
                    mj_model, mj_model.eq_solref[index], mj_model.eq_solimp[index], linear_inverse_mass
                ),
                "angular_mass": 1 / angular_inverse_mass,
            }
        )
    return welds


def _read_sensor(tree: KinematicTree, index: int) -> TableRow:
    mj_model = tree.mj_model
    kind, target_id = mj_model.sensor_type[index], mj_model.sensor_objid[index]
    row = {"kind": kind, "address": mj_model.sensor_adr[index]}
    if kind in sensors.QPOS_SENSORS | sensors.QVEL_SENSORS:
        return row | {
            "source_index": (mj_model.jnt_qposadr if kind in sensors.QPOS_SENSORS else mj_model.jnt_dofadr)[target_id]
        }
    if kind == sensors.CONTACT:
        return row
    return row | {
        "site": tree.get_site_frame(target_id),
        "source_index": mj_model.site_bodyid[target_id],
        "radius": mj_model.site_size[target_id, 0],
    }
