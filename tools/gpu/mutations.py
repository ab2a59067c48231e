"""Seeded, mechanical changes to the 2021 source's kernels and their Python wrappers."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

# Files, their share of the mutants, and the groups of checks that reach them. A header recompiles eleven files.
TARGETS = (
    ("csrc/layer_norm_cuda_kernel.cu", 24, ("layer_norm",)),
    ("csrc/multi_tensor_adam.cu", 9, ("adam",)),
    ("csrc/multi_tensor_apply.cuh", 6, ("adam", "l2norm", "kernels")),
    ("csrc/multi_tensor_scale_kernel.cu", 4, ("scale",)),
    ("csrc/multi_tensor_axpby_kernel.cu", 4, ("axpby",)),
    ("csrc/multi_tensor_l2norm_kernel.cu", 7, ("l2norm", "novograd")),
    ("csrc/multi_tensor_l2norm_scale_kernel.cu", 2, ("l2norm",)),
    ("csrc/multi_tensor_sgd_kernel.cu", 4, ("sgd", "master_sgd")),
    ("csrc/multi_tensor_lamb.cu", 6, ("lamb",)),
    ("csrc/multi_tensor_lamb_stage_?.cu", 2, ("lamb_stages",)),
    ("csrc/multi_tensor_adagrad.cu", 3, ("adagrad",)),
    ("csrc/multi_tensor_novograd.cu", 3, ("novograd",)),
    ("apex/normalization/fused_layer_norm.py", 7, ("layer_norm", "training")),
    ("apex/optimizers/fused_adam.py", 8, ("adam", "training")),
    ("apex/optimizers/fused_sgd.py", 3, ("sgd",)),
    ("apex/optimizers/fused_lamb.py", 3, ("lamb",)),
    ("apex/optimizers/fused_adagrad.py", 2, ("adagrad",)),
    ("apex/optimizers/fused_novograd.py", 3, ("novograd",)),
)
# For each kind, a pattern and what replaces it.
KINDS = {
    "bounds": {" < ": " <= ", " <= ": " < ", " > ": " >= ", " >= ": " > "},
    "operators": {
        **{r" \+ ": " - ", " - ": " + ", r"(?<=[\w)\]]) \* ": " / ", " / ": " * ", r" \+= ": " = ", " -= ": " += "},
        **{" && ": " || ", r" \|\| ": " && ", " == ": " != ", " != ": " == ", " and ": " or ", " is not ": " is "},
    },
    "constants": {
        r"(?<![\w.])(?<!e-)\d+(?![\w.>])": lambda number: str(int(number[0]) + 1),
        r"(?<![\w.])\d+\.\d*": lambda number: str(float(number[0]) * 1.01 or 0.01),
        r"(?<=\de-)\d+": lambda number: str(int(number[0]) - 1),
        **{r"\bTrue\b": "False", r"\bFalse\b": "True"},
    },
    "barriers": {r"__syncthreads\(\);": ";"},
    "types": {
        r"\bint64_t\b": "int",
        r"static_cast<(U|float)>\(([\w\[\]+]+)\)": r"static_cast<\1>(at::Half(float(\2)))",
        r"torch\.float32": "torch.float16",
    },
    "streams": {r"\bstream>>>": "0>>>"},
    "memory": {r"\bzeros(?=\(|_like)": "empty", r"\.contiguous\(\)": ""},
}


@dataclass(frozen=True)
class Mutant:
    path: str
    line: int
    column: int
    kind: str
    before: str  # the whole line
    after: str
    groups: tuple[str, ...]

    @property
    def name(self):
        return f"{Path(self.path).name}-{self.line}-{self.column}-{self.kind}"

    def apply(self, tree):
        lines = (tree / self.path).read_text().split("\n")
        lines[self.line - 1] = self.after
        (tree / self.path).write_text("\n".join(lines))


def choose(tree, count, seed):
    """A kind is drawn before a place, so that the few barriers and streams are not lost among the operators."""
    draw, chosen = random.Random(seed), []
    for pattern, share, groups in TARGETS:
        found = [mutant for path in sorted(tree.glob(pattern)) for mutant in candidates(tree, path, groups)]
        for _ in range(min(len(found), round(count * share / 100))):
            kinds = sorted({mutant.kind for mutant in found})
            places = [[mutant for mutant in found if mutant.kind == kind] for kind in kinds]
            (of_one_kind,) = draw.choices(places, weights=[len(each) ** 0.25 for each in places])
            chosen.append(draw.choice(of_one_kind))
            found.remove(chosen[-1])
    return chosen


def candidates(tree, path, groups):
    text = path.read_text()
    lines = text.split("\n")
    for number, code in enumerate(_code_of(text, path.suffix).split("\n")):
        for kind, rules in KINDS.items():
            for pattern, replacement in rules.items():
                for match in re.finditer(pattern, code):
                    new = replacement(match) if callable(replacement) else match.expand(replacement)
                    after = lines[number][: match.start()] + new + lines[number][match.end() :]
                    name = path.relative_to(tree).as_posix()
                    yield Mutant(name, number + 1, match.start() + 1, kind, lines[number], after, groups)


def _code_of(text, suffix):
    """Comments and strings become blanks, and so do the lines whose numbers only name a C++ type."""
    prose = r'""".*?"""|#[^\n]*|"[^"\n]*"|\'[^\'\n]*\''
    if suffix != ".py":
        prose = r'/\*.*?\*/|//[^\n]*|"[^"\n]*"|#pragma[^\n]*|DISPATCH_[^\n]*'
    return re.sub(prose, lambda match: re.sub(r"[^\n]", " ", match[0]), text, flags=re.S)
