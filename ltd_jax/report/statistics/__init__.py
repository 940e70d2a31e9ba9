"""Groups run records and computes accuracies, confidence intervals and verdicts."""
