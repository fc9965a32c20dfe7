"""Exits with 0 if this interpreter has the project's requirements, and those of the extra that is named."""

import sys
from importlib.metadata import version
from pathlib import Path

import tomli
from packaging.requirements import Requirement

project = tomli.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
wanted = project["dependencies"] + project["optional-dependencies"].get(sys.argv[1], [])
for requirement in map(Requirement, wanted):
    if requirement.marker and not requirement.marker.evaluate():
        continue
    if not requirement.specifier.contains(version(requirement.name), prereleases=True):
        sys.exit(1)
