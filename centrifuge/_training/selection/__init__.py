"""Which rows carry gradient.

In reading order: `settings`, and the `rules` that they name. A `step` has a `layout`, where its rows lie; a `choice`
of those that are kept; and an `audit` of the gradients. `copies` finds the rows that need no work,
`loss` chooses, and `graph` finds a step again.
"""
