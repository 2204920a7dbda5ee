"""Reads and writes `sweep.json`, which lists a sweep's jobs so that a missing run directory can be recreated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cpid.core.files import convert_parse_errors, dump_yaml, parse_yaml, write_json
from cpid.core.secrets import mask_credentials
from cpid.runs.formats import FORMAT, migrate_config, read_versioned_json
from cpid.runs.run_directory import SWEEP_FILE, RunDirectory


@dataclass
class Sweep:
    """The jobs and the launcher of the sweep in the directory `path`."""

    path: Path
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The config that each job started with, by the name of its run directory."""
    launcher: dict[str, Any] | list[str] = field(default_factory=list)
    """Hydra's `hydra.launcher` node, or in format 1 the overrides that compose it."""

    @classmethod
    def read(cls, path: Path) -> Sweep:
        content = read_versioned_json(file := path / SWEEP_FILE)
        with convert_parse_errors(file):
            jobs = {name: job if content["format"] == 1 else parse_yaml(job) for name, job in content["jobs"].items()}
            return cls(path, {name: migrate_config(job, file) for name, job in jobs.items()}, content["launcher"])

    def write(self) -> None:
        jobs = {name: dump_yaml({"format": FORMAT, **mask_credentials(config)}) for name, config in self.jobs.items()}
        write_json(self.path / SWEEP_FILE, {"format": FORMAT, "launcher": self.launcher, "jobs": jobs})

    def add_jobs(self, jobs: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Add jobs as pairs of a name and a config. A name that is in use gets a numeric suffix."""
        used_names = {name.lower() for name in (*self.jobs, *(entry.name for entry in self.path.iterdir()))}
        for requested_name, config in jobs:
            name, number = requested_name, 1
            while name.lower() in used_names:
                name = f"{requested_name}_{(number := number + 1)}"
            used_names.add(name.lower())
            self.jobs[name] = dict(config)

    def list_run_directories(self) -> list[RunDirectory]:
        """Return the run directory of each job, after creating any that is missing."""
        run_directories = [RunDirectory(self.path / name) for name in self.jobs]
        for run_directory, config in zip(run_directories, self.jobs.values(), strict=True):
            if not run_directory.exists:
                run_directory.create(config)
        return run_directories
