"""A result: our figure, what it is compared with, and the target."""

import math
from dataclasses import dataclass

from .locks import OURS

UNITS = {"µs": 1e6, "ms": 1e3, "s": 1, "%": 100, "KB": 1 / 1024}  # from seconds, shares and bytes


@dataclass(frozen=True)
class Target:
    """Bounds on our figure divided by the comparison's."""

    text: str
    least: float = 0
    most: float = math.inf


LEVEL = Target("no higher", most=1)


def lower(times):
    return Target(f"{times}x lower", most=1 / times)


def within(times):
    return Target(f"within {times}x", most=times)


@dataclass(frozen=True)
class Row:
    """`others` has a figure for each comparison, or None for a lock that let two jobs overlap."""

    case: str
    unit: str
    ours: float
    others: dict[str, float | None]
    target: Target | None = None

    @classmethod
    def among(cls, case, unit, figures, target=None):
        """From the figures of several locks, ours included."""
        if figures[OURS] is None:
            raise AssertionError(f"{case}: {OURS} let two jobs overlap")
        others = {name: figure for name, figure in figures.items() if name != OURS}
        return cls(case, unit, figures[OURS], others, target)

    @property
    def best(self):
        return min((name for name, figure in self.others.items() if figure is not None), key=self.others.get)

    @property
    def ratio(self):
        return self.ours / self.others[self.best]

    @property
    def met(self):
        return self.target.least <= self.ratio <= self.target.most


def number(value):
    """Three digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value else "0"


def figure_text(figure, unit):
    return "no exclusion" if figure is None else f"{number(figure * UNITS[unit])} {unit}"


def ratio_text(row):
    if row.unit == "%":
        return f"{row.ratio:.1%} of it"
    if row.ratio >= 1:
        return f"{number(row.ratio)}x higher"
    return f"{number(1 / row.ratio)}x lower" if row.ratio else "none at all"


def markdown(rows):
    """A table of the rows, then one of every peer's figure for the rows that have several."""
    lines = [["Case", OURS, "Compared with", "Its figure", "Ratio", "Target", "Met"]]
    for row in rows:
        figures = figure_text(row.ours, row.unit), row.best, figure_text(row.others[row.best], row.unit)
        verdict = (row.target.text, "yes" if row.met else "**no**") if row.target else ("", "")
        lines.append([row.case, *figures, ratio_text(row), *verdict])
    tables = [lines]
    if wide := [row for row in rows if len(row.others) > 1]:
        tables.append([["Case", *wide[0].others]])
        for row in wide:
            tables[-1].append([row.case, *(figure_text(figure, row.unit) for figure in row.others.values())])
    return "\n\n".join(map(_table, tables))


def _table(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
