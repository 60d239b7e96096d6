"""`centrifuge doctor`. The `command` prints each `check` of the `kernels`, and of whole `steps`."""
