# The launcher's defaults. A task's own defaults replace them, and your overrides replace both.
task: cartpole  # built-in, an Isaac Lab, mjlab or Gymnasium id, or module:factory
imports: []  # packages to import first, which register your own tasks
agent: null  # Isaac Lab: another registered rsl_rl config. "none" ignores the task's agent config
presets: []  # Isaac Lab's presets
env: {}  # env.<path>=value reaches the task's config or options
sim: {}  # sim.<name>=value reaches Isaac Lab's launcher

num_envs: 1024  # on each rank
num_steps_per_env: 24
iterations: 150  # in all, also when resuming
seed: 0
device: auto  # cpu, cuda or cuda:<index>
execution: auto  # eager, cuda_graph or emulated
compile: false
rnn_kernel: auto  # triton or torch, for LSTM and GRU layers in the update. auto is Triton on a GPU
precision: fp32  # or bf16, for the update
tf32: true  # on a GPU

policy: {}  # policy=mlp|lstm|gru, and policy.<argument of ActorCritic>=value
ppo: {}  # ppo.<rsl_rl's name>=value
init_from: null  # an rsl_rl checkpoint to take the weights from

final_obs: auto  # bootstrap, early or off. auto is early on Isaac Lab and mjlab if episodes are long, else bootstrap
truncation_wins: null  # true: a step with both flags is a time-out
clip_actions: null
stagger: false  # start each env at a random point of its time limit
nonfinite: skip  # or raise

resets:
  path: null  # a file of start states
  order: shuffle  # sequential, uniform, weighted or failures
  fields: null  # [names], or {name: [columns]}
  weights: null  # the field that holds them
  floor: 0.1
  success: null  # termination terms that mean success; by default one called "success"
  apply: null  # motion_frame, or module:function
  states: initial  # or all, for recorder files
  quaternions: null  # xyzw or wxyz; by default the simulator's own
  decimal: null  # "." or ","
  storage: auto  # device or host

run_dir: null  # by default runs/<task>/<date and time>
save_interval: 50
keep_checkpoints: 3  # beside the best one
logger: []  # wandb, tensorboard, or [wandb,tensorboard]
wandb:
  project: isaac-collect
  entity: null
  name: null
  mode: null  # online, offline or disabled
profile: false  # write a profiler trace of one iteration
