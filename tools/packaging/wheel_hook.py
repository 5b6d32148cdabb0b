"""Puts the engine into the wheel, which then suits any Python 3."""

import subprocess
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EngineHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.engine = tempfile.TemporaryDirectory()
        subprocess.run([f"{self.root}/tools/packaging/engine", self.engine.name], check=True)
        build_data["force_include"][self.engine.name] = "sluice/engine"
        build_data.update(tag="py3-none-manylinux_2_28_x86_64", pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.engine.cleanup()
