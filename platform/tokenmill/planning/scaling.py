"""Fits loss = floor + a / parameters^alpha + b / tokens^beta to a ladder of small runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.plots import figure
from tokenmill.storage import Location

# A few short runs cannot tell a steep term from a shallow one with a lower floor.
_EXPONENTS = np.arange(0.05, 1.001, 0.01)


class Rung(NamedTuple):
    parameters: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class ScalingLaw:
    floor: float
    a: float
    alpha: float
    b: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.floor + self.a / parameters**self.alpha + self.b / tokens**self.beta


def fit_law(rungs: Sequence[Rung]) -> ScalingLaw:
    """Given its exponents the law is linear, so the search over them finds the best fit of all."""
    from scipy.optimize import nnls

    parameters, tokens, losses = np.array(rungs, float).T

    def fit(alpha: float, beta: float) -> tuple[float, ScalingLaw]:
        terms = np.column_stack([np.ones(len(rungs)), parameters**-alpha, tokens**-beta])
        scales = terms.max(0)
        weights, error = nnls(terms / scales / losses[:, None], np.ones(len(rungs)))
        floor, a, b = (weights / scales).tolist()
        return error, ScalingLaw(floor, a, round(alpha, 2), b, round(beta, 2))

    fits = itertools.starmap(fit, itertools.product(_EXPONENTS.tolist(), repeat=2))
    return min(fits, key=lambda found: found[0])[1]


def draw_law(law: ScalingLaw, rungs: Sequence[Rung], target: Rung, file: Location) -> None:
    tokens = np.geomspace(
        min(rung.tokens for rung in rungs), max(r.tokens for r in [*rungs, target])
    )
    with figure(file, "Loss against tokens, by model size", "tokens", "validation loss") as axes:
        for size in sorted({rung.parameters for rung in rungs}):
            own = [rung for rung in rungs if rung.parameters == size]
            (line,) = axes.plot(tokens, law.loss(size, tokens), label=f"{size:,} parameters")
            axes.scatter([r.tokens for r in own], [r.loss for r in own], color=line.get_color())
        label = f"{target.parameters:,} parameters, predicted"
        axes.plot(tokens, law.loss(target.parameters, tokens), "k--", label=label)
        axes.scatter([target.tokens], [target.loss], color="black", marker="*", s=150)
        axes.set_xscale("log")
        axes.legend()
