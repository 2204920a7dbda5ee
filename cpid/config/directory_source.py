"""A Hydra config source for the user's config directories.

Hydra's own file source finds `# @package` only before any other line, so it misses the header after `---`, a comment
or a byte order mark.
"""

import re
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

SCHEME = "dir"
_PACKAGE_HEADER = re.compile(r"(?:[ \t]*(?:---[ \t]*)?(?:[#%].*)?\n)*?[ \t]*(?:---[ \t]+)?#[ \t]*@package[ \t]+(\S+)")


class DirectoryConfigSource(ConfigSource):
    """Reads YAML files under a search path entry of the form `dir://PATH`."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def _get_file(self, config_path: str) -> Path:
        return Path(self.path, config_path if config_path.endswith(".yaml") else f"{config_path}.yaml")

    def load_config(self, config_path: str) -> ConfigResult:
        if not (file := self._get_file(config_path)).is_file():
            raise ConfigLoadError(f"config file not found: {file}")
        with file.open(encoding="utf-8-sig") as stream:
            header = _PACKAGE_HEADER.match(stream.read())
            stream.seek(0)
            config = OmegaConf.load(stream)
        return ConfigResult(self.provider, self.full_path(), config, {"package": header[1] if header else None})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._get_file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:  # type: ignore[valid-type]
        names = set()
        for entry in Path(self.path, config_path).iterdir():
            entry_type = ObjectType.GROUP if entry.is_dir() else ObjectType.CONFIG if entry.suffix == ".yaml" else None
            if entry_type and results_filter in (None, entry_type) and entry.name != "__pycache__":
                names.add(entry.name.removesuffix(".yaml"))
        return sorted(names)
