"""Compiles models so that they behave as under MuJoCo 2.3.3, on which the official tasks run."""

import warnings

import mujoco

_DISABLE_BITS = mujoco.mjtDisableBit

# MuJoCo's warnings go to the console, and by default also to a file in the working directory.
_log_config = mujoco.MjLogConfig.get()
_log_config.logto_file = False
_log_config.set()


def compile_with_legacy_behavior(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Compile `spec`, reverting the changes since MuJoCo 2.3.3 that a model parameter can revert."""
    for geom in spec.geoms:
        geom.margin /= 2  # MuJoCo now adds a pair's margins, where 2.3.3 took the maximum.
    spec.option.disableflags |= _DISABLE_BITS.mjDSBL_NATIVECCD.value | _DISABLE_BITS.mjDSBL_MULTICCD.value
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compiler attribute 'settotalmass'")  # In Gymnasium's HalfCheetah.
        model = spec.compile()
    # In 2.3.3, a weld's rotational rows used the translational inverse weight.
    welded_bodies = model.eq_obj2id[model.eq_type == mujoco.mjtEq.mjEQ_WELD.value]
    model.body_invweight0[welded_bodies, 1] = model.body_invweight0[welded_bodies, 0]
    return model
