"""Records one episode as a GIF or an MP4: a 2D scene with the robot's path and cost, or a custom env's own frames."""

import io
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image

from cpid import envs
from cpid.core.errors import RunFailure, UserError
from cpid.core.files import write_bytes
from cpid.core.rng import GlobalGenerators
from cpid.envs import custom
from cpid.envs.drawing import draw_scene
from cpid.envs.scene import build_scene

_FRAMES_PER_SECOND = 25
_MAX_RENDERED_STEPS = 5000


type PolicyFunction = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]


def record_video(
    env: str | custom.CustomEnvSpec,
    act: PolicyFunction,
    seed: int,
    path: Path,
    cost_names: Sequence[str],
    **overrides: Any,
) -> None:
    """Record an episode of the policy `act` from `seed`, and write it atomically to `path`.

    `env` is the name of a built-in task, with `overrides`, or a custom env. `act` maps a batch of observations, the
    episode's sums of the costs in `cost_names`, and the action masks or None, to actions.
    """
    with GlobalGenerators(seed), ExitStack() as stack:
        if isinstance(env, custom.CustomEnvSpec):
            rendering = stack.enter_context(custom.make_rendering_env(env, seed, cost_names))
            frames = _render_custom_env(rendering, act, seed)
            frame_rate = rendering.metadata.get("render_fps") or _FRAMES_PER_SECOND
        elif env in envs.catalog.FAST:
            frames, frame_rate = _render_builtin_task(env, act, seed, cost_names, overrides), _FRAMES_PER_SECOND
        else:
            raise UserError(f"--video needs a task of the fast engine, and {env} has only the official one")
        content = (_encode_gif if path.suffix.lower() == ".gif" else _encode_mp4)(frames, frame_rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content)


def _encode_gif(frames: Iterator[Image.Image], frame_rate: float) -> bytes:
    # GIF durations are in hundredths of a second, and viewers slow down frames shorter than two.
    stride = math.ceil(frame_rate / 50)
    first_frame, *other_frames = (
        frame.quantize(64, Image.Quantize.FASTOCTREE) for frame in islice(frames, 0, None, stride)
    )
    durations = np.diff(
        10 * np.round(np.arange(len(other_frames) + 2) * 100 * stride / frame_rate).astype(int)
    ).tolist()
    content = io.BytesIO()
    first_frame.save(
        content,
        "gif",
        save_all=True,
        append_images=other_frames,
        duration=durations if other_frames else durations[0],
        loop=0,
    )
    return content.getvalue()


def _encode_mp4(frames: Iterator[Image.Image], frame_rate: float) -> bytes:
    """Run ffmpeg directly: imageio's writer rescales frames to a multiple of 16, and ignores ffmpeg failures."""
    first_frame = next(frames)
    input_options = f"-f rawvideo -pix_fmt rgb24 -s {first_frame.width}x{first_frame.height} -r {frame_rate} -i -"
    output_options = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -loglevel error"
    with tempfile.TemporaryDirectory() as temporary_directory:
        command = [
            imageio_ffmpeg.get_ffmpeg_exe(),
            *input_options.split(),
            *output_options.split(),
            f"{temporary_directory}/video.mp4",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg:
            assert ffmpeg.stdin is not None
            with suppress(BrokenPipeError):
                ffmpeg.stdin.writelines(frame.tobytes() for frame in chain([first_frame], frames))
            stderr_text = ffmpeg.communicate()[1].decode(errors="replace").strip()
        if ffmpeg.returncode or stderr_text:
            raise RunFailure(f"ffmpeg could not encode the video (exit code {ffmpeg.returncode}). {stderr_text[-300:]}")
        return Path(temporary_directory, "video.mp4").read_bytes()


def _render_custom_env(env: custom.CostEnvWrapper, act: PolicyFunction, seed: int) -> Iterator[Image.Image]:
    observation, _ = env.reset(seed=seed)
    accumulated_costs = np.zeros((1, len(env.env_spec.cost_names)))
    for _ in range(_MAX_RENDERED_STEPS):
        masks = None if env.action_mask is None else env.action_mask[None]
        observation, _, terminated, truncated, info = env.step(act(observation[None], accumulated_costs, masks)[0])
        accumulated_costs += info.get("costs", 0.0)
        yield Image.fromarray(np.asarray(env.render())).convert("RGB")
        if terminated or truncated:
            return


def _render_builtin_task(
    name: str, act: PolicyFunction, seed: int, cost_names: Sequence[str], overrides: dict[str, Any]
) -> Iterator[Image.Image]:
    vector_env = envs.make_vec(name, engine="fast", **overrides)
    observations, _ = vector_env.reset(seed=seed)
    scene = build_scene(vector_env)
    stride = math.ceil(1 / (_FRAMES_PER_SECOND * scene.step_seconds) - 1e-9)
    trail, totals, previous_cost, step = [(scene.robot_position, False)], np.zeros(2), 0.0, 0
    accumulated_costs = np.zeros((1, len(cost_names)))
    while not (vector_env.terminated[0] or vector_env.truncated[0]):
        observations, rewards, _, _, info = vector_env.step(act(observations, accumulated_costs, None))
        accumulated_costs += [info[f"cost_{name}" if name else "cost"][0] for name in cost_names]
        totals += rewards[0], info["cost"][0]
        step += 1
        if step % stride == 0 or vector_env.terminated[0] or vector_env.truncated[0]:
            scene = build_scene(vector_env)
            trail.append((scene.robot_position, totals[1] > previous_cost))
            previous_cost = totals[1]
            yield draw_scene(scene, trail, f"step {step}    return {totals[0]:.1f}    cost {totals[1]:.0f}")
