"""Fits the elementary functions' polynomials, and writes backends/cpu/llvm/scalar/coefficients.py.

Run `python tools/fit_polynomials.py`; it prints each fit's greatest error.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mpmath import mp, mpf

OUTPUT = Path(__file__).parent.parent / "src/netkiln/backends/cpu/llvm/scalar/coefficients.py"
POINTS, ROUNDS = 96, 24
mp.dps = 80


@dataclass
class Fit:
    """`function` on an interval, as a polynomial or as a quotient whose denominator starts with 1."""

    formula: str
    function: Callable[[mpf], mpf]
    interval: tuple[float, float]
    terms: dict[int, int]
    """How many coefficients, by the float's width."""
    weight: Callable[[mpf], mpf] | None = None
    """What an error counts for; by default it is relative."""
    starts_with_one: bool = False
    is_quotient: bool = False


def solve(fit: Fit, terms: int) -> tuple[list[list[mpf]], mpf]:
    """Lawson's method: least squares, weighted again by each round's errors, tends to the minimax fit."""
    low, high = fit.interval
    xs = [low + (high - low) * mp.sin(mp.pi * (at + 0.5) / (2 * POINTS)) ** 2 for at in range(POINTS)]
    ys = [fit.function(x) for x in xs]
    weights = [fit.weight(x) if fit.weight else 1 / y for x, y in zip(xs, ys, strict=True)]
    fixed = int(fit.starts_with_one)
    columns = [[x**power for x in xs] for power in range(fixed, terms)]
    if fit.is_quotient:
        columns += [[-y * x**power for x, y in zip(xs, ys, strict=True)] for power in range(1, terms)]
    emphasis, divisors = [mpf(1)] * POINTS, [mpf(1)] * POINTS
    for _ in range(ROUNDS):
        scales = [e * (w / d) ** 2 for e, w, d in zip(emphasis, weights, divisors, strict=True)]
        scaled = [[s * c for s, c in zip(scales, column, strict=True)] for column in columns]
        normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in scaled])
        found = [*[mpf(1)] * fixed, *mp.lu_solve(normal, [mp.fdot(a, [y - fixed for y in ys]) for a in scaled])]
        above, below = found[:terms], [mpf(1), *found[terms:]]
        divisors = [horner(below, x) for x in xs]
        errors = [abs((horner(above, x) / d - y) * w) for x, y, w, d in zip(xs, ys, weights, divisors, strict=True)]
        emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return [above, below] if fit.is_quotient else [above], max(errors)


def horner(coefficients: list[mpf], x: mpf) -> mpf:
    return coefficients[0] + x * horner(coefficients[1:], x) if coefficients else mpf(0)


def of_root(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    return lambda square: function(mp.sqrt(square))


def erf_argument(t: mpf) -> mpf:
    return 2 * (1 + t) / (1 - t)


HALF_LN2, LOG_SQUARE, QUARTER_PI_SQUARE = (-0.3467, 0.3467), (0, 0.02944), (0, 0.617)
FITS = {
    "EXP": Fit("exp(r) = P(r)", mp.exp, HALF_LN2, {32: 6}, starts_with_one=True),
    "EXP2": Fit("2^f = P(f)", lambda f: 2**f, (0, 1), {32: 6}, starts_with_one=True),
    "EXPM1": Fit("expm1(r) = r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, HALF_LN2, {32: 5, 64: 11}, abs),
    "LOG": Fit(
        "2 atanh(s) = 2s + s^3 P(s^2)",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        LOG_SQUARE,
        {32: 3, 64: 7},
        abs,
    ),
    "LOG_TAIL": Fit(
        "atanh(s) = s + s^3 / 3 + s^5 P(s^2)",
        of_root(lambda s: (mp.atanh(s) - s - s**3 / 3) / s**5),
        LOG_SQUARE,
        {64: 8},
        lambda z: z * z,
    ),
    "SIN": Fit(
        "sin(r) = r + r^3 P(r^2)", of_root(lambda r: (mp.sin(r) - r) / r**3), QUARTER_PI_SQUARE, {32: 3, 64: 6}, abs
    ),
    "COS": Fit(
        "cos(r) = 1 + r^2 P(r^2)", of_root(lambda r: (mp.cos(r) - 1) / r**2), QUARTER_PI_SQUARE, {32: 4, 64: 7}, abs
    ),
    "ATAN": Fit("atan(r) = r + r^3 P(r^2)", of_root(lambda r: (mp.atan(r) - r) / r**3), (0, 1), {32: 8, 64: 20}, abs),
    "TANH_QUOTIENT": Fit(
        "tanh(x) = x P(x^2) / Q(x^2)",
        of_root(lambda x: mp.tanh(x) / x),
        (0, 81),
        {32: 5},
        starts_with_one=True,
        is_quotient=True,
    ),
    "ERF_QUOTIENT": Fit(
        "erf(x) = x P(x^2) / Q(x^2)", of_root(lambda x: mp.erf(x) / x), (0, 15), {32: 6}, is_quotient=True
    ),
    "ERF": Fit("erf(x) = x + x P(x^2)", of_root(lambda x: mp.erf(x) / x - 1), (0, 1), {64: 12}, lambda _: 1),
    "ERFC": Fit(
        "erfc(x) = exp(-x^2) P((x - 2) / (x + 2))",
        lambda t: mp.erfc(erf_argument(t)) * mp.exp(erf_argument(t) ** 2),
        (-1 / 3, 1 / 2),
        {64: 13},
        lambda t: mp.exp(-(erf_argument(t) ** 2)),
    ),
}


def main() -> None:
    lines = ['"""Written by tools/fit_polynomials.py. Coefficients by the float\'s width, the constant term first."""']
    for name, fit in FITS.items():
        entries = []
        for bits, terms in fit.terms.items():
            polynomials, error = solve(fit, terms)
            print(f"{name}, float{bits}: {float(error):.2g}")
            rounded = np.array(polynomials, f"f{bits // 8}")
            texts = [f"({', '.join(map(str, row))})" for row in rounded]
            entries.append(f"{bits}: ({', '.join(texts)})")
        lines += ["", f"# {fit.formula}", f"{name} = {{{', '.join(entries)}}}"]
    lines += ["", "# 2 / pi, times 2^1168", f"TWO_OVER_PI = {two_over_pi(1168)}"]
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run(["ruff", "format", OUTPUT], check=True)


def two_over_pi(bits: int) -> str:
    with mp.workprec(2 * bits):
        digits = f"{int(mp.ldexp(2 / mp.pi, bits)):x}"
    return "int(" + " ".join(f'"{digits[at : at + 100]}"' for at in range(0, len(digits), 100)) + ", 16)"


if __name__ == "__main__":
    main()
