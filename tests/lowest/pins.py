"""Print pip constraints that hold each dependency to the lower bound that it is declared with."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = (needs for name, needs in project["optional-dependencies"].items() if name != "dev")
for requirement in (*project["dependencies"], *(need for needs in extras for need in needs)):
    if bound := re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([\d.]+)(?:,<.*)?", requirement):
        print(f"{bound[1]}=={bound[2]}")
