"""The precision lab: what a number format costs a model, and where."""

from gatework.precision.audit import Audit, audit
from gatework.precision.compare import Comparison, compare
from gatework.precision.drift import Drift, delta_inputs, drift
from gatework.precision.plan import Plan, nbytes, plan
from gatework.precision.ranges import Ranges, ranges
from gatework.precision.reports import Report, Table
from gatework.precision.round_weights import round_weights
from gatework.precision.sensitivity import Sensitivity, sensitivity
from gatework.precision.ulps import Sweep, sweep, ulp

__all__ = [
    "Audit",
    "Comparison",
    "Drift",
    "Plan",
    "Ranges",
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
    "ranges",
    "round_weights",
    "sensitivity",
    "sweep",
    "ulp",
]
