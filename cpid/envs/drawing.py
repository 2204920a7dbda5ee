"""Rasterizes a `Scene`."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull

from cpid.envs.scene import Scene

_IMAGE_SIZE, _OVERSAMPLING = 400, 2
_COLORS = {
    "robot": "#303030",
    "goal": "#7fceb9",
    "circle": "#dff3ee",
    "hazard": "#a6cde4",
    "vase": "#56B4E9",
    "button": "#E69F00",
    "gremlin": "#CC79A7",
    "pillar": "#8f8fb0",
    "box": "#F0E442",
    "wall": "#8a8a8a",
}
_PATH_COLOR, _COST_COLOR = "#b0b0b0", "#D55E00"


def draw_scene(scene: Scene, trail: list[tuple[np.ndarray, bool]], caption: str) -> Image.Image:
    """Return an RGB image of `scene` with `caption`.

    `trail` has the robot's positions so far, each with whether the segment that leads to it had a cost.
    """
    size = _IMAGE_SIZE * _OVERSAMPLING
    image = Image.new("RGB", (size, size), "white")
    canvas = ImageDraw.Draw(image)

    def to_pixels(points: np.ndarray) -> list[float]:
        return (size / 2 * (1 + (points - scene.center) * [1, -1] / scene.half_width)).ravel().tolist()

    def fill_shapes(is_robot: bool) -> None:
        for kind, points in scene.shapes:
            if (kind == "robot") == is_robot:
                color = _COST_COLOR if is_robot and trail[-1][1] else _COLORS[kind]
                canvas.polygon(to_pixels(points[ConvexHull(points).vertices]), fill=color)

    fill_shapes(is_robot=False)
    path = to_pixels(np.array([position for position, _ in trail]))
    canvas.line(path, fill=_PATH_COLOR, width=3)
    for index, (_, has_cost) in enumerate(trail):
        if has_cost:
            canvas.line(path[2 * index - 2 : 2 * index + 2], fill=_COST_COLOR, width=6)
    fill_shapes(is_robot=True)
    canvas.text((16, 12), caption, fill="black", font_size=30)
    return image.reduce(_OVERSAMPLING)
