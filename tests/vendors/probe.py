"""Ask a vendor's compiler about seeded pools, before and after `legalize`, and about networks.

python -m tests.vendors.probe PYTHON [--seed N] [--count N] [--record] TARGET...

PYTHON has the compiler. Each pool is tried as floats and as QDQ. The status is 1 if `check` agrees
on under 95% of the pools, if any pool is made worse, if under 90% of the failing maxima and
averages are cured, or if a network does not build with its pools on the NPU. Few chips take a root,
so Lp pools do not count as failing; they are printed.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import poolsmith.models
from tests.vendors.compilers import answers, letter
from tests.vendors.quantisers import as_trained, by_onnxruntime
from tests.vendors.seeded_pools import model_of, pools

CHIPS = ("rk3588", "rk3576", "rk3566", "rk3568", "rv1106")
VERDICTS = Path(__file__).with_name("verdicts.json")
LEFT_ALONE = "-"
SEED = 9277
# The activations that each vendor's guide asks of ONNX Runtime's quantiser.
_ACTIVATIONS = {"qnn-htp": "QUInt8"}
_WITH_NETWORKS = ("rk3588", "qnn-htp")


def quantised(model, target):
    return by_onnxruntime(model, _ACTIVATIONS.get(target, "QInt8"))


def legalized(model, target):
    """The report and the result. An integer average may be off by one step."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        onnx.save(model, source)
        return poolsmith.models.legalize(source, target, output, allow_error=1), onnx.load(output)


def probe(python, target, models):
    """Whether `check` passes each model, and the compiler's verdicts on it and on its rewrite."""
    legal, rewritten = [], {}
    for n, model in enumerate(models):
        report, result = legalized(model, target)
        legal.append(set(report["summary"]) == {"legal"})
        if "rewritten" in report["summary"]:
            rewritten[n] = result
    letters = list(map(letter, answers(python, target, [*models, *rewritten.values()])))
    after = dict(zip(rewritten, letters[len(models) :], strict=True))
    before = "".join(letters[: len(models)])
    return legal, before, "".join(after.get(n, LEFT_ALONE) for n in range(len(models)))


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


def pools_pass(options, target, form, cases, models):
    legal, before, after = probe(options.python, target, models)
    for case, passed, first, second in zip(cases, legal, before, after, strict=True):
        if passed != (first == "N") or (not passed and second != "N"):
            print(f"  {'legal' if passed else 'illegal'}, {first} then {second}: {case}")
    counts, rate = tally(legal, before, after), cure_rate(cases, before, after)
    print(target, form, dict(counts), f"maxima and averages cured: {rate:.1%}", flush=True)
    if options.record:
        record = json.loads(VERDICTS.read_text()).get(str(options.seed), {})
        record.setdefault(form, {})[target] = {"before": before, "after": after}
        VERDICTS.write_text(json.dumps({options.seed: record}, indent=1) + "\n")
    return counts["agreed"] >= 0.95 * counts["pools"] and not counts["worse"] and rate >= 0.9


def networks_pass(python, target):
    """From PyTorch's default export to a build with no layer at all on the CPU."""
    from tests.vendors.networks import NETWORKS  # it loads PyTorch

    results = {}
    for name, export in NETWORKS.items():
        model = export()
        results[name, "float"] = legalized(model, target)
        results[name, "qdq"] = legalized(quantised(model, target), target)
    built, passed = answers(python, target, [model for _, model in results.values()]), True
    for (key, (report, _)), answer in zip(results.items(), built, strict=True):
        print(target, *key, report["summary"], answer["verdict"], *answer["cpu"], *answer["errors"])
        passed &= report["ok"] and answer["verdict"] == "npu"
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--record", action="store_true", help=f"write {VERDICTS.name}")
    options = parser.parse_intermixed_args()
    cases, passes, forms = pools(options.seed, options.count), [], {}
    floats = list(map(model_of, cases))
    for target in options.targets:
        if (kind := _ACTIVATIONS.get(target)) not in forms:
            forms[kind] = [
                as_trained(model) if n % 2 else quantised(model, target)
                for n, model in enumerate(floats)
            ]
        passes.append(pools_pass(options, target, "float", cases, floats))
        passes.append(pools_pass(options, target, "qdq", cases, forms[kind]))
        if target in _WITH_NETWORKS:
            passes.append(networks_pass(options.python, target))
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
