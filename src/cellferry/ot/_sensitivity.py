"""How an entropic plan answers a small change in the weights of its points."""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .._log import warn
from ._coupling import ConvergenceWarning, Coupling, safe_inverse
from ._entropic import EntropicCoupling
from ._reordered import Reordered
from ._types import Array

_TOL, _MOST_STEPS = 0.05, 200
# Parts of a balanced plan that exchange no mass at all have no answer otherwise.
_MOST_DAMPING = 0.9999


def sensitivities(plan: Coupling, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The change in log P[i, j], as a term for each row and one for each column, with the total mass held fixed.

    It is of first order in `rows` and `columns`, the changes in the log weights, which are points × cases.
    """
    solved = plan.plan if isinstance(plan, Reordered) else plan
    assert isinstance(solved, EntropicCoupling)
    first, second = np.minimum(solved.problem.damping, _MOST_DAMPING)
    sent, received = (masses / masses.sum() for masses in plan.marginals)
    rows, columns = rows - sent @ rows, columns - received @ columns
    # Sinkhorn's two updates become one linear system for g, which is symmetric in sqrt(received) * g.
    root = np.sqrt(received)[:, None]

    def unscaled(flat: Array) -> Array:
        return flat.reshape(columns.shape) * safe_inverse(root)

    def onto_columns(values: Array) -> Array:
        return (second * root * plan.T.barycenters(values)).ravel()

    system = LinearOperator(
        (columns.size, columns.size), lambda g: g - onto_columns(first * plan.barycenters(unscaled(g))), dtype=float
    )
    g, short = cg(system, -onto_columns(rows - first * plan.barycenters(columns)), rtol=_TOL, maxiter=_MOST_STEPS)
    if short:
        warn("The plan's answer to new weights did not converge. Raise epsilon, or pass rho.", ConvergenceWarning)
    columns = columns + unscaled(g)
    rows = rows - first * plan.barycenters(columns)
    return rows - sent @ rows, columns - received @ columns
