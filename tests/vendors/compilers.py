"""Vendors' compilers, each in its own environment. A verdict is kept there, and asked for once."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

import poolsmith.models
from poolsmith.rewrite import load_target

_JUDGES = Path(poolsmith.models.__file__).with_name("judges")
_LETTERS = {"npu": "N", "cpu": "c", "errors": "e", "crashed": "x", "timeout": "t"}


def answers(python, target, models):
    """What the target's judge says of each model. Making the environment anew forgets them."""
    judge = load_target(target).judge
    words = ["--platform", judge.platform, *(["--dtype", judge.dtype] if judge.dtype else [])]
    kept = Path(python).absolute().parents[1] / "verdicts"
    kept.mkdir(exist_ok=True)
    stored = [model.SerializeToString() for model in models]
    files = [kept / hashlib.sha256(repr(words).encode() + data).hexdigest() for data in stored]
    found = {file: json.loads(file.read_text()) for file in files if file.exists()}
    new = {file: data for file, data in zip(files, stored, strict=True) if file not in found}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{n}.onnx") for n in range(len(new))]
        for path, data in zip(paths, new.values(), strict=True):
            path.write_bytes(data)
        script = _JUDGES / f"{judge.compiler}_child.py"
        command = [python, "-I", script, *words, "--seconds", "600", *paths]
        if new:
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                for file, line in zip(new, child.stdout, strict=True):
                    found[file] = json.loads(line)
                    if found[file]["verdict"] != "timeout":
                        file.write_text(line)
    return [found[file] for file in files]


def letter(answer):
    return _LETTERS[answer["verdict"]]
