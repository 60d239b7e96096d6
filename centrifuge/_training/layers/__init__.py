"""A model's layers, as the probe and the strategies see them.

- `unit`: intercepts a module's calls.
- `survey`: finds the layers, and notes before each pass how they are hooked, compiled and sharded.
- `parts`: reads the call of a module inside a layer, or after the layers, as one on rows.
- `attention`: our attention, which reaches a layer in the place of its mask.
- `checkpoints`, `parallelism`, `noise`: what other libraries put around and into a layer.
- `routing`: follows tokens to their experts.
- `states`: the tensors in a model's own cache, and copies of it.
- `snapshot`: the settings that a layer's result depends on, beside its inputs and weights.
"""
