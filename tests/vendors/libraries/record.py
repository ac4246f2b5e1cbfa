"""Ask a library about every seeded case, hold poolsmith to it cell by cell, and keep its answers.

python -m tests.vendors.libraries.record acl|timvx|miopen
"""

import importlib
import sys
from collections import Counter
from pathlib import Path

from tests.vendors.libraries import judging

RECORDS = Path(__file__).parents[2] / "dialects/frameworks/vectors/libraries"


def main(name):
    module = importlib.import_module(f"tests.vendors.libraries.{name}")
    library, counts, lines = module.Library(), Counter(), []
    for seed in range(judging.CASES):
        case = module.draw(seed)
        theirs = library(case)
        lines.append(judging.digest(theirs))
        ours = case.ours()
        verdict = case.verdict(judging.equal(ours, theirs), lines[-1])
        if verdict == "listed" and not case.is_as_near_as_said(ours, theirs):
            verdict = "failed"
        counts[verdict] += 1
        if verdict == "failed":
            print(f"{name} case {seed} failed ({lines[-1]}): {case}")
    (RECORDS / f"{name}.txt").write_text("\n".join([*lines, ""]))
    print(name, dict(counts))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
