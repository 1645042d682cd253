"""Derives the constants of the kernels' math functions, and prints them as a module.

python tools/fit_polynomials.py > src/castiron/compiler/kernel_ir/mathematics/coefficients.py

Each polynomial is the shortest that keeps its share of the function's relative error below a fraction of an ulp.
Reweighted least squares (Lawson's method) brings it close to the minimax one. Its coefficients are rounded one at
a time, and the later ones are fitted again to make up for that.
"""

import itertools
import textwrap

import mpmath as mp

mp.mp.prec = 500
PRECISIONS = {"float32": 24, "float64": 53}
POINTS = 160
TWO_OVER_PI_BITS = 1184


def problems(precision):
    """name: (what it approximates, interval, exact value, what an error in it does to the result)."""
    half_step, quarter_turn = mp.log(2) / 2 * 1.001, mp.pi / 4 * 1.001
    widest_ratio = ((mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)) ** 2 * 1.001

    def odd(function):
        """function(x) = x + x z P(z), where z = x²."""
        return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z * mp.sqrt(z) / function(mp.sqrt(z))

    return {
        "EXP": (
            "exp(r) = 1 + r + r² P(r), for |r| <= log(2) / 2",
            (-half_step, half_step),
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
        ),
        "ERF": (
            "log(erfc(x)) = x P(x) - x, until erf(x) rounds to 1",
            (0, {24: 4, 53: 6}[precision]),
            lambda x: mp.log(mp.erfc(x)) / x + 1,
            # The floor keeps the fit from wandering off where erfc is too small to matter.
            lambda x: x * max(mp.erfc(x), mp.ldexp(8, -precision)) / mp.erf(x),
        ),
        "ERFC": (
            "log2(erfc(x)) = x P(x), as nearly as a sum with 1 can tell",
            (0, {24: 4, 53: 6}[precision]),
            lambda x: mp.log(mp.erfc(x), 2) / x,
            lambda x: x * mp.log(2) * max(mp.erfc(x), mp.ldexp(8, -precision)) / 3,
        ),
        "EXP2": (
            "2^r = 1 + r P(r), for |r| <= 1 / 2, as nearly as ERFC needs",
            (-0.5, 0.5),
            lambda r: mp.powm1(2, r) / r,
            lambda r: abs(r) / mp.power(2, r) / 5,
        ),
        "ATANH": ("atanh(s) = s + s z P(z), with z = s² <= (3 - √8)²", (0, widest_ratio), *odd(mp.atanh)),
        "ATANH_TAIL": (
            "atanh(s) = s + s z / 3 + s z² P(z), with the further bits that a power needs",
            (0, widest_ratio),
            lambda z: (odd(mp.atanh)[0](z) - mp.mpf(1) / 3) / z,
            lambda z: z**2 * {24: 2**8, 53: 2**11}[precision],
        ),
        "SIN": ("sin(r) = r + r z P(z), with z = r² <= (π / 4)²", (0, quarter_turn**2), *odd(mp.sin)),
        "COS": (
            "cos(r) = 1 + z P(z)",
            (0, quarter_turn**2),
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
        ),
        "ASIN": ("asin(x) = x + x z P(z), with z = x² <= 1 / 4", (0, 0.25), *odd(mp.asin)),
        "ATAN": ("atan(x) = x + x z P(z), with z = x² <= 1", (0, 1), *odd(mp.atan)),
    }


def least_squares(points, values, weights, powers):
    def moment(power, factors):
        return mp.fsum(w * f * x**power for x, w, f in zip(points, weights, factors, strict=True))

    sums = {power: moment(power, [1] * len(points)) for power in range(2 * powers[0], 2 * powers[-1] + 1)}
    gram = mp.matrix([[sums[i + j] for j in powers] for i in powers])
    return list(mp.lu_solve(gram, [moment(power, values) for power in powers]))


def fit(interval, function, sensitivity, precision):
    middle, radius = mp.fsum(interval) / 2, (interval[1] - interval[0]) / 2
    points = [middle + radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * POINTS)) for k in range(POINTS)]
    values, scales = [function(x) for x in points], [sensitivity(x) for x in points]

    def residuals(coefficients):
        return [y - mp.polyval(coefficients[::-1], x) for x, y in zip(points, values, strict=True)]

    def errors(coefficients):
        return [abs(residual) * scale for residual, scale in zip(residuals(coefficients), scales, strict=True)]

    allowed = mp.ldexp(0.4, -precision)
    for length in itertools.count(2):
        weights = [scale**2 for scale in scales]
        if max(errors(least_squares(points, values, weights, range(length)))) > 4 * allowed:
            continue
        for _ in range(8):
            found = errors(least_squares(points, values, weights, range(length)))
            weights = [weight * error for weight, error in zip(weights, found, strict=True)]
        rounded = []
        for power in range(length):
            exact = least_squares(points, residuals(rounded or [0]), weights, range(power, length))[0]
            rounded.append(mp.fadd(exact, 0, prec=precision))
        if max(errors(rounded)) <= allowed:
            return [float(coefficient) for coefficient in rounded]


def wrapped(text, indent):
    return textwrap.fill(text, 118, initial_indent=indent, subsequent_indent=indent)


def main():
    print('"""Generated by tools/fit_polynomials.py. The constant term of a polynomial comes first."""\n')
    print("from fractions import Fraction\nfrom typing import Final\n\nfrom castiron.format.dtypes import DType\n")
    print("# fmt: off")
    with mp.workprec(2 * TWO_OVER_PI_BITS):
        print(f"LOG_2: Final = Fraction({int(mp.ldexp(mp.log(2), 160)):#x}, 2**160)")
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}", 100)
    print("TWO_OVER_PI: Final = Fraction(int(", *(f'    "{line}"' for line in digits), sep="\n", end=",\n")
    print(f"    16,\n), 2**{TWO_OVER_PI_BITS})")
    for name, (meaning, *_) in problems(24).items():
        print(f"\n# {meaning}\n{name}: Final = {{")
        for dtype, precision in PRECISIONS.items():
            coefficients = fit(*problems(precision)[name][1:], precision)
            print(
                f"    DType.{dtype}: (", wrapped(" ".join(f"{c!r}," for c in coefficients), " " * 8), "    ),", sep="\n"
            )
        print("}")
    print("# fmt: on")


if __name__ == "__main__":
    main()
