"""Ask Rockchip's compiler about seeded pools, before and after `legalize`, and record its verdicts.

python -m tests.vendors.probe PYTHON [--seed N] [--count N] [--record] [CHIP...]

PYTHON has rknn-toolkit2. The status is 1 if `check` agrees on under 95% of the pools, if any pool
is made worse, or if under 90% of the failing maxima and averages are cured. The RV1106 takes no
root, so no Lp pool can be cured there; the rate of all pools is printed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import poolsmith.models
from poolsmith.rewrite import load_target
from tests.vendors.seeded_pools import model_of, pools

CHIPS = ("rk3588", "rk3576", "rk3566", "rk3568", "rv1106")
VERDICTS = Path(__file__).with_name("verdicts.json")
_CHILD = Path(poolsmith.models.__file__).with_name("judges") / "rknn_child.py"
_LETTERS = {"npu": "N", "cpu": "c", "errors": "e", "crashed": "x", "timeout": "t"}
LEFT_ALONE = "-"


def compiled(python, chip, paths):
    """A letter for each model."""
    judge = load_target(chip).judge
    command = [python, "-I", _CHILD, "--platform", judge.platform, "--dtype", judge.dtype, *paths]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return [_LETTERS[json.loads(line)["verdict"]] for line in done.stdout.splitlines()]


def probe(python, chip, models):
    """Whether `check` passes each model, and the compiler's verdicts on it and on its rewrite."""
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(folder, f"{n}.onnx") for n in range(len(models))]
        legal, rewritten = [], {}
        for n, (model, path) in enumerate(zip(models, sources, strict=True)):
            onnx.save(model, path)
            output = path.with_suffix(".legal.onnx")
            nodes = poolsmith.models.legalize(path, chip, output)["nodes"]
            legal.append(all(node["status"] == "legal" for node in nodes))
            if any(node["status"] == "rewritten" for node in nodes):
                rewritten[n] = output
        letters = compiled(python, chip, [*sources, *rewritten.values()])
    after = dict(zip(rewritten, letters[len(sources) :], strict=True))
    before = "".join(letters[: len(sources)])
    return legal, before, "".join(after.get(n, LEFT_ALONE) for n in range(len(sources)))


def tally(legal, before, after):
    counts = Counter(dict.fromkeys(("pools", "agreed", "missed", "failing", "cured", "worse"), 0))
    for passed, first, second in zip(legal, before, after, strict=True):
        fails = first != "N"
        counts["pools"] += 1
        counts["agreed"] += passed != fails
        counts["missed"] += passed and fails
        counts["failing"] += fails
        counts["cured"] += fails and second == "N"
        counts["worse"] += second != LEFT_ALONE and _badness(second) > _badness(first)
        counts["errors to crash"] += first == "e" and second in "xt"
    return counts


def cure_rate(cases, before, after):
    """The share of the failing maxima and averages whose rewrites are wholly on the NPU."""
    rows = zip(cases, before, after, strict=True)
    ends = [second for case, first, second in rows if first != "N" and case.operator != "LpPool"]
    return ends.count("N") / len(ends) if ends else 1.0


def _badness(letter):
    """A build that logs errors is as unusable as none."""
    return {"N": 0, "c": 1}.get(letter, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("chips", nargs="*", default=CHIPS)
    parser.add_argument("--seed", type=int, default=8231)
    parser.add_argument("--count", type=int, default=250)
    parser.add_argument("--record", action="store_true", help=f"write {VERDICTS.name}")
    options = parser.parse_intermixed_args()
    cases, short = pools(options.seed, options.count), False
    models = list(map(model_of, cases))
    for chip in options.chips:
        legal, before, after = probe(options.python, chip, models)
        for case, passed, first, second in zip(cases, legal, before, after, strict=True):
            if passed != (first == "N") or (not passed and second != "N"):
                print(f"  {'legal' if passed else 'illegal'}, {first} then {second}: {case}")
        counts = tally(legal, before, after)
        print(chip, dict(counts), flush=True)
        short |= counts["agreed"] < 0.95 * counts["pools"] or counts["worse"] > 0
        short |= cure_rate(cases, before, after) < 0.9
        if options.record:
            record = json.loads(VERDICTS.read_text()) if VERDICTS.exists() else {}
            record.setdefault(str(options.seed), {})[chip] = {"before": before, "after": after}
            VERDICTS.write_text(json.dumps(record, indent=1) + "\n")
    if "rk3588" in options.chips:
        from tests.vendors.networks import NETWORKS  # it loads PyTorch

        _, before, after = probe(options.python, "rk3588", [make() for make in NETWORKS.values()])
        for name, first, second in zip(NETWORKS, before, after, strict=True):
            print(f"{name}: {first} then {second}")
            short |= (first if second == LEFT_ALONE else second) != "N"
    return int(short)


if __name__ == "__main__":
    sys.exit(main())
