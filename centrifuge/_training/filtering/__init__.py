"""Which rows carry gradient, and a backward on those alone.

In reading order: a `step` has a `choice` of the rows that are `kept`, by the `rules`, and an `audit` of the gradients.
`loss` chooses, and `graph` finds a step again. `replay` is the backward.
"""
