"""Marks cases of a parametrised test as exhaustive, which leaves them to `scripts/test.sh --all`."""

import pytest


def mark_exhaustive_except(cases, *kept):
    """Return `cases` as parameters, marked `exhaustive` unless they are among `kept`. A tuple holds several arguments."""
    cases = list(cases)
    assert all(case in cases for case in kept)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in kept else pytest.mark.exhaustive)
        for case in cases
    ]


def mark_exhaustive(*cases):
    """Return `cases` as parameters that are all marked `exhaustive`."""
    return mark_exhaustive_except(cases)
