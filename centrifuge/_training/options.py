"""The defaults of `patch`. The command line reads them, so this imports no torch."""


class NotGiven(float):
    """The default of `drop`. It is 0, and tells a caller who left `drop` out from one who wrote `drop=0`."""


DROP = NotGiven(0)
SELECT = "sample"
TRIAL_DROP = 0.5  # what `check_gradient`, the demo and the benchmarks try
