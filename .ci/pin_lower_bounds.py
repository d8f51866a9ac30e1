"""Print NAME==VERSION for the lower bounds of Python, the dependencies and the build tools in a pyproject.toml."""

import sys
from pathlib import Path

import tomli
from packaging.requirements import Requirement

pyproject = tomli.loads(Path(sys.argv[1]).read_text())
project = pyproject["project"]
for text in (f"python{project['requires-python']}", *project["dependencies"], *pyproject["build-system"]["requires"]):
    requirement = Requirement(text)
    lower_bounds = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    if len(lower_bounds) != 1:
        sys.exit(f"{text!r} must have one lower bound, written as >=VERSION")
    print(f"{requirement.name}=={lower_bounds[0]}")
