"""Time PyTorch's products at the shapes that `cohort doctor` uses. Prints a JSON line for each."""

import json
import sys
from functools import partial
from timeit import repeat

import torch
from arithmetic import MATRICES


def main(precision: str) -> None:
    for matrix, (_, tokens, outputs, inputs) in MATRICES.items():
        shapes = [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
        x, weight, d_out = (torch.randn(shape).to(getattr(torch, precision)) for shape in shapes)
        factors = {
            "forward": (x, weight.T),
            "input gradient": (d_out, weight),
            "weight gradient": (d_out.T, x),
        }
        for product, (left, right) in factors.items():
            seconds = min(repeat(partial(torch.mm, left, right, out=left @ right), number=1, repeat=3))
            print(json.dumps([matrix, product, 2 * tokens * outputs * inputs / seconds]))


if __name__ == "__main__":
    main(sys.argv[1])
