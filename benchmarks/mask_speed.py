"""create_mask against paddle.incubate.asp.create_mask, 2:4 in fp32, per weight."""

from functools import partial

import numpy as np
from harness import fastest, report
from paddle.incubate import asp as stock

from paddlenlp_asp import create_mask

TARGETS = {"mask_1d": 1000, "mask_2d_greedy": 30, "mask_2d_best": 10}


def main() -> None:
    rng = np.random.default_rng(0)
    small = rng.standard_normal((512, 512), np.float32)
    weight = rng.standard_normal((4096, 4096), np.float32)
    tenfold = rng.standard_normal((40960, 4096), np.float32)
    for algo, target in TARGETS.items():
        stock_mask = partial(stock.create_mask, small, stock.MaskAlgo[algo.upper()])
        theirs = fastest(stock_mask, 3) / small.size
        ours = fastest(partial(create_mask, weight, mask_algo=algo))
        report(f"{algo}: speed against stock", theirs / (ours / weight.size), "x", at_least=target)
        if algo == "mask_1d":
            report("  a plain copy, against the same", theirs / (fastest(weight.copy) / weight.size), "x")
        larger = fastest(partial(create_mask, tenfold, mask_algo=algo), 3)
        report("  time for ten times the weights", larger / ours, "x", at_most=12)
        for name, mask in [("ours", create_mask(small, mask_algo=algo)), ("stock", stock_mask())]:
            report(f"  share of the magnitude kept, {name}", abs(small * mask).sum() / abs(small).sum(), "")


if __name__ == "__main__":
    main()
