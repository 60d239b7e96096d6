"""The defaults of `patch`. The command line reads them, so this imports no torch."""

DROP, SELECT = 0.5, "sample"
