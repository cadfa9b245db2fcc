PYTHON ?= python3
# For another build of torch: make train TORCH=torch==2.13.0
TORCH ?= torch
BIN := .venv/bin
UV := .venv-uv/bin/uv
OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\(.*\)",/\1/p' pyproject.toml)
RSL_RL := 2.3.3 3.1.3 3.3.0 4.0.1 5.4.2 5.5.1 6.1.0
ASSETS := ISAACSIM_ASSET_ROOT="$(CURDIR)/tests/assets/isaac-assets"
ISAAC := $(ASSETS) .venv-isaaclab/bin/python
MJLAB := .venv-mjlab/bin/python
MJLAB_PINS := mjlab==1.6.1 torch==2.11.0
# The simulators need Python 3.12: one on the PATH, or pyenv's, or else one that uv downloads.
PYTHON312 ?= $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null \
	|| ls -d "$$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python 2>/dev/null | tail -n 1 | grep . || echo 3.12)

STANDIN := tests/standin/run
QUICK_TESTS := -q --durations=10 -n 2 -m "not slow" --dist worksteal

# Packages are installed without bytecode. Unless Python may keep it, each process that a test starts compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train walk test test-oldest test-pairs test-slow test-sims test-standin check format docs bench bench-sims forecast evidence gpu-check wheels

train: .venv/.base
	$(BIN)/isaac-collect train task=cartpole policy=lstm env.hide_velocity=true $(ARGS)

walk: .venv-walk/.ready
	.venv-walk/bin/python scripts/walk.py run_dir=runs/go1 $(ARGS)

test: .venv/.test
	$(BIN)/pytest $(QUICK_TESTS) $(ARGS)

# The same tests, on the oldest torch that we accept
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest $(QUICK_TESTS) $(ARGS)

test-pairs: .venv/.test
	$(BIN)/pytest -q -n 2 --dist worksteal tests/test_pairs.py $(ARGS)

# Compilation, kills, packaging, Gymnasium's tasks, the manual's examples and the GPU check's CPU steps.
# The kernels' builds are in test-kernels. QUICK=1 leaves out what is marked long.
test-slow: .venv/.dev .venv/.rsl-rl
	$(BIN)/pytest -q --durations=10 -n 2 -m "slow$(if $(QUICK), and not long)" -k "not without_spills" --dist worksteal $(ARGS)

test-sims: .venv-isaaclab/.ready .venv-mjlab/.ready .venv-isaaclab2/.ready
	OMP_NUM_THREADS=1 $(MAKE) -j 2 --output-sync test-isaac-lab test-mjlab test-kernels test-isaac-lab-2

.PHONY: test-isaac-lab test-mjlab test-kernels test-isaac-lab-2
test-isaac-lab: .venv-isaaclab/.ready
	$(ISAAC) -m pytest -q tests/sims/test_isaac_lab.py $(patsubst %,tests/sims/test_isaac_lab_%.py,deployment extensions legged rsl_rl rl_games) \
		tests/sims/test_scoring.py tests/sims/test_step_graphs.py tests/sims/test_warp_on_the_tape.py $(ARGS)

test-mjlab: .venv-mjlab/.ready
	$(MJLAB) -m pytest -q $(patsubst %,tests/sims/test_%.py,mjlab mjlab_deployment mjlab_terms c_physics scoring step_graphs) $(ARGS)

# With the Triton that comes with the simulators' torch: in its interpreter, and built for four kinds of GPU
test-kernels: .venv-mjlab/.ready
	$(MJLAB) -m pytest -q tests/policy/test_scan.py $(ARGS)

# Isaac Lab 2.3's wheel with Isaac Sim stubbed, on its torch 2.7, and an install beside that
test-isaac-lab-2: .venv-isaaclab2/.ready .venv-oldest/.ready
	.venv-oldest/bin/pytest -q tests/sims/test_isaac_lab_2.py $(ARGS)
	$(BIN)/pytest -q tests/sims/test_install.py $(ARGS)

# The CUDA path, on the stand-in for a GPU. QUICK=1 leaves out what is marked slow.
test-standin: test-standin-core test-standin-sims

.PHONY: test-standin-core test-standin-sims
test-standin-core: .venv/.dev
	$(STANDIN) $(BIN)/python -m pytest -q -n 2 --dist worksteal -m cuda $(if $(QUICK),tests/graphs/test_cuda.py -k "not lstm and not gru") $(ARGS)

test-standin-sims: export STANDIN_GPUS=2
test-standin-sims: .venv-isaaclab/.ready .venv-mjlab/.ready
	$(STANDIN) $(MJLAB) -m pytest -q tests/standin $(if $(QUICK),,tests/graphs/test_cuda.py) -k "not isaac" $(if $(QUICK),-m "not slow") $(ARGS)
	$(ASSETS) $(STANDIN) .venv-isaaclab/bin/python -m pytest -q tests/standin -k isaac $(if $(QUICK),-m "not slow") $(ARGS)
	$(STANDIN) $(MJLAB) -m pytest -q tests/sims/test_step_graphs.py $(if $(QUICK),-k "Cartpole-Balance") $(ARGS)
	$(STANDIN) .venv-isaaclab/bin/python -m pytest -q tests/sims/test_warp_on_the_tape.py $(ARGS)
	$(if $(QUICK),,$(ASSETS) $(STANDIN) .venv-isaaclab/bin/python -m pytest -q tests/sims/test_step_graphs.py $(ARGS))

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The API reference and the tables of settings, from the code
docs: .venv/.test
	$(BIN)/python tests/manual.py

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.bench bench-sims
	for name in speed torchrl_policy algorithms scaling datasets warm_start; do $(BIN)/python -m benchmarks.$$name || exit 1; done
	$(BIN)/python -m benchmarks.sac update short --compile

bench-sims: .venv-isaaclab/.ready .venv-mjlab/.ready
	$(ISAAC) -m benchmarks.simulators cartpole cartpole-warp
	$(ISAAC) -m benchmarks.prefix
	$(ISAAC) -m benchmarks.rl_games speed
	$(MJLAB) -m benchmarks.simulators go1-host-bound go1
	$(MJLAB) -m benchmarks.c_physics

# Go2 has one physics call in a step, and is charged the time of Go1's four.
forecast: .venv/.bench .venv/.rsl-rl .venv-isaaclab/.ready .venv-mjlab/.ready
	$(STANDIN) $(BIN)/python -m benchmarks.torchrl_policy
	PYTHONPATH=.venv/rsl_rl/5.5.1 $(STANDIN) $(MJLAB) -m benchmarks.forecast go1 g1-tracking $(ARGS)
	$(STANDIN) $(MJLAB) -m benchmarks.forecast --sac
	$(ASSETS) $(STANDIN) .venv-isaaclab/bin/python -m benchmarks.forecast go2 --physics-ms 4.08 $(ARGS)

evidence: export OMP_NUM_THREADS=1
evidence: .venv/.bench .venv-isaaclab/.ready .venv-mjlab/.ready
	$(MJLAB) -m benchmarks.go1
	$(ISAAC) -m benchmarks.learning isaac-mlp --libraries ours ours-early ours-bf16 rsl_rl
	$(BIN)/python -m benchmarks.learning cartpole --libraries ours ours-off
	$(BIN)/python -m benchmarks.learning recall
	$(BIN)/python -m benchmarks.learning hopper report
	$(ISAAC) -m benchmarks.recurrent isaac-lstm
	$(BIN)/python -m benchmarks.recurrent cartpole report
	$(BIN)/python -m benchmarks.final_observations
	$(ISAAC) -m benchmarks.sim_to_real isaac
	$(BIN)/python -m benchmarks.sim_to_real mirror rnd
	$(BIN)/python -m benchmarks.sac hopper
	$(BIN)/python -m benchmarks.sac hopper --libraries ppo --seeds 0
	$(ISAAC) -m benchmarks.sac cartpole
	$(BIN)/python -m benchmarks.sac report
	$(ISAAC) -m benchmarks.rl_games learning
	$(BIN)/python -m benchmarks.imitation
	$(BIN)/python -m benchmarks.value_scale

# It runs in $(PYTHON) as it is. Offline: `make wheels` on a machine with a network, then `make gpu-check WHEELS=wheels`.
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(WHEELS),:$(CURDIR)/.gpu-site)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(if $(WHEELS),"$(PYTHON)" benchmarks/unpack_wheels.py "$(WHEELS)" .gpu-site)
	"$(PYTHON)" -m benchmarks.gpu_check $(ARGS)

# What a machine with torch may lack. Use its version of Python. For torch before 2.11: TENSORDICT='tensordict<0.11'
TENSORDICT ?= tensordict
wheels:
	"$(PYTHON)" -m pip wheel -q --no-deps --wheel-dir wheels "$(TENSORDICT)" pyvers cloudpickle packaging hydra-core \
		"omegaconf<2.4" "antlr4-python3-runtime==4.9.*" gymnasium farama-notifications array-api-compat tqdm \
		rsl-rl-lib GitPython gitdb smmap pytest pluggy iniconfig pygments pytest-xdist execnet hypothesis sortedcontainers \
		pyyaml filelock ftfy wcwidth

.venv/.base: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "isaac_collect needs Python 3.11+. Set PYTHON=.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile "$(TORCH)" -e .
	touch $@

.venv/.test .venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/pip install -q --no-compile -e ".[$*]"
	touch $@

# The versions of rsl_rl that we run inside. The tests put one at a time ahead of the installed one.
.venv/.rsl-rl: .venv/.base
	for version in $(RSL_RL); do \
		$(BIN)/pip install -q --no-deps --upgrade --target .venv/rsl_rl/$$version rsl-rl-lib==$$version || exit 1; done
	touch $@

.venv-isaaclab2/.ready: .venv/.dev
	$(BIN)/pip install -q --no-deps --upgrade --python-version 3.11 --target .venv-isaaclab2 isaaclab==2.3.2.post1
	touch $@

# In a venv of its own, so that the simulators can be installed while ours is.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

.venv-oldest/.ready: pyproject.toml | $(UV)
	test -x .venv-oldest/bin/python || $(UV) venv -q --python "$(PYTHON)" .venv-oldest
	$(UV) pip install -q --python .venv-oldest torch==$(OLDEST_TORCH) -e ".[test]"
	touch $@

.venv-walk/.ready: pyproject.toml | $(UV)
	test -x .venv-walk/bin/python || $(UV) venv -q --python "$(PYTHON)" .venv-walk
	$(UV) pip install -q --python .venv-walk $(MJLAB_PINS) -e ".[c-physics,video,export]"
	touch $@

# The simulator goes in first. Installing us afterwards must leave each of its packages as it was.
.venv-isaaclab/.ready: SIMULATOR := isaaclab==3.0.0
.venv-mjlab/.ready: SIMULATOR := $(MJLAB_PINS)
.venv-isaaclab/.ready: EXTRAS := export
.venv-mjlab/.ready: EXTRAS := export,c-physics
.venv-isaaclab/.ready .venv-mjlab/.ready: %/.ready: pyproject.toml | $(UV)
	test -x $*/bin/python || $(UV) venv -q --python "$(PYTHON312)" $*
	$(UV) pip install -q --python $* $(SIMULATOR)
	$(UV) pip freeze -q --exclude-editable --python $* > $*/before.txt
	$(UV) pip install -q --python $* -e ".[$(EXTRAS)]" pytest h5py hypothesis
	$(UV) pip install -q --python $* --no-deps rl-games==1.6.5 skrl==2.1.1 gym==0.26.2 gym-notices tensorboardX
	$(UV) pip freeze -q --python $* > $*/after.txt
	! grep -vxFf $*/after.txt $*/before.txt
	touch $@
