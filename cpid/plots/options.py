"""The options of `cpid-plot` that change what a figure shows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

type AxisRange = tuple[float | None, float | None]
"""The ends of an axis. None extends that end to include all the data."""


class Band(StrEnum):
    """What a curve's band, or a point's error bar, shows about the seeds."""

    AUTO = "auto"
    CI = "ci"
    SEM = "sem"
    STD = "std"
    RANGE = "range"
    NONE = "none"


@dataclass(frozen=True)
class PlotOptions:
    """Axes are identified by the names that `axis_ranges.name_axes` gives them."""

    smoothing_window: int = 1
    band: Band = Band.AUTO
    axis_ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    log_axes: Collection[str] = ()
