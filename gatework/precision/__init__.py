"""The precision lab: what a number format costs a model, and where."""

from gatework.precision.auditing import Audit, audit
from gatework.precision.comparing import Comparison, compare
from gatework.precision.drifting import Drift, delta_inputs, drift
from gatework.precision.lowering import round_weights
from gatework.precision.planning import Plan, nbytes, plan
from gatework.precision.reports import Report, Table
from gatework.precision.scanning import Sensitivity, sensitivity
from gatework.precision.ulps import Sweep, sweep, ulp

__all__ = [
    "Audit",
    "Comparison",
    "Drift",
    "Plan",
    "Report",
    "Sensitivity",
    "Sweep",
    "Table",
    "audit",
    "compare",
    "delta_inputs",
    "drift",
    "nbytes",
    "plan",
    "round_weights",
    "sensitivity",
    "sweep",
    "ulp",
]
