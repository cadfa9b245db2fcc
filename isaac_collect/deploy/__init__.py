"""From a run to a robot: the exported files, the controller that runs them, and the check of both against the task.

Start with `export`. It writes the `model` of the actor through `onnx_file` and `torchscript`, and the `bundle` beside
them: deploy.yaml, a copy of `controller`, and a check file. `sim2sim` runs those files against the task.
"""
