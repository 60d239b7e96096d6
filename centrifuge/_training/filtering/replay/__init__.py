"""Makes a module's call one autograd node, whose backward runs on the kept rows.

In the forward, the linear modules and attention keep their results on a tape. In the backward, the module's code runs
again on the kept rows, and those hand their kept rows back. Autograd on that small graph is the filtered backward.

- `segment` is the forward, `node` the backward, and `replay` the second run of the code.
- `precedent` is what the forward's own graph shows. It lets later calls of a usual layer build none.
- `tape` says which ops are kept. The `recorder` writes it and the `player` reads it, by the ops in `recorded`.
"""
