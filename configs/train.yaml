# Hydra's primary config. It holds no values: `isaac-collect train --cfg job` prints the defaults of a task.
defaults:
  - policy: null
  - _self_
