"""The lab's measures in float64, and the checks that every report must pass."""

import json

import numpy as np
import pytest

from tests.references import f64


def further(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def log_softmax(logits):
    shifted = f64(logits) - f64(logits).max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl(reference, logits):
    log_p, log_q = log_softmax(reference), log_softmax(logits)
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)


def perplexity(logits, tokens):
    return np.exp(-np.take_along_axis(log_softmax(logits)[:, :-1], tokens[:, 1:, None], -1).mean())


def mean_error(reference, value):
    sizes = np.linalg.norm(f64(value) - f64(reference), axis=-1)
    return (sizes / np.linalg.norm(f64(reference), axis=-1)).mean()


def assert_displays(report, text):
    assert text in str(report) and text in report._repr_html_()
    assert text in json.dumps(report.to_dict(), allow_nan=False)
    axes = report.plot().axes
    assert all(panel.get_xlabel() and panel.has_data() for panel in axes) and axes[0].get_ylabel()
