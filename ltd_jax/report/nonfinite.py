"""Masks test examples with non-finite logits, which count as neither correct nor incorrect."""

import pandas as pd


def mask_nonfinite(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return `outcomes` with NaN scores and `first_error` -1 in each row whose `nonfinite` is set."""
    if "nonfinite" not in outcomes:
        return outcomes
    is_finite = outcomes["nonfinite"] == 0
    return outcomes.assign(
        correct=outcomes["correct"].where(is_finite),
        correct_tokens=outcomes["correct_tokens"].where(is_finite),
        first_error=outcomes["first_error"].where(is_finite, -1),
    )
