"""Why a model fails: the limit of each factor, and the controls that attribute it to a cause.

`causes.diagnose_subject` is the entry point, and `docs/diagnosis.md` describes the method.
"""
