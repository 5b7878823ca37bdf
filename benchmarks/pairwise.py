"""Error and interval coverage of the pairwise likelihood, beside the full one, in simulation."""

import argparse
from itertools import product

import numpy as np

from tests.slate_simulation import compare_likelihoods

# Slates per item, slate size, click rate, and the largest accepted ratio of the errors.
CASES = [(200, 10, 0.15, 1.05), (200, 10, 0.65, 1.05), (200, 10, 1, 1.05), (80, 30, 1, 1.12)]


def report_case(name, case, seed_count, **options):
    """Print the means over the seeds. Return the ratio of the errors, and the pairwise coverage."""
    runs = [compare_likelihoods(seed, *case, **options) for seed in range(seed_count)]
    full, pairwise = np.mean([[np.hstack(fit) for fit in run] for run in runs], axis=0)
    print(
        f"{name:36}{full[0]:7.3f}{pairwise[0]:9.3f}{pairwise[0] / full[0]:7.3f}",
        f"  {full[1]:.1%}, {pairwise[1]:.1%}",
        f"({', '.join(f'{coverage:.1%}' for coverage in pairwise[2:])})",
        flush=True,
    )
    return pairwise[0] / full[0], pairwise[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=5000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, failures = parser.parse_args(), []
    print(f"{'':36}{'full':>7}{'pairwise':>9}{'ratio':>7}   coverage: full, pairwise (by tercile)")
    for (slates_per_item, size, click_rate, max_ratio), is_similar in product(CASES, (False, True)):
        case = arguments.items, slates_per_item * arguments.items, size, click_rate, is_similar
        name = f"{'similar' if is_similar else 'random'} slates of {size}, {click_rate:.0%} won"
        ratio, coverage = report_case(name, case, arguments.seeds)
        if is_similar and click_rate == 1:
            # Strong and weak items never meet, so the default prior biases both fits alike.
            _, coverage = report_case('  with prior "auto"', case, arguments.seeds, prior="auto")
        if ratio > max_ratio or not 0.92 <= coverage <= 0.98:
            failures.append(name)
    assert not failures, f"error or coverage out of range: {failures}"


if __name__ == "__main__":
    main()
