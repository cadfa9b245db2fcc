"""What Go1 learns with us and with rsl_rl, and what our options gain it. Run it in mjlab's venv.

python -m benchmarks.go1 <step> ... [--seeds ...]

A step is a case to train, a comparison such as `compare_mlp`, or `walk`, `animation` or `falls`. Without any, all run.
"""

import argparse
import dataclasses
import subprocess
import sys
from pathlib import Path

import yaml

from isaac_collect.run.tasks.simulators import MjlabLoader
from isaac_collect.sims.c_physics import c_physics

RESULTS = Path("runs/go1_benchmark")
CONFIGS = Path(__file__).parents[1] / "configs"
HARD_PUSHES = f"config={CONFIGS / 'hard_pushes.yaml'}"
ITERATIONS = 200  # Go1 walks by then, and is still getting better.
LSTM_WIDTH = 64

FROM_SCRATCH = [f"config={CONFIGS / 'walk.yaml'}", f"iterations={ITERATIONS}"]
BLIND = [*FROM_SCRATCH, "env.observations.actor.terms.base_lin_vel=null"]
FROM_THE_WALK = [f"init_from={RESULTS / 'walk'}", "iterations=60"]
SHORT = [*FROM_THE_WALK, "env.episode_length_s=3"]
OURS = {
    "mlp": FROM_SCRATCH,
    "lstm": [*BLIND, "policy=lstm", f"policy.rnn_hidden_dim={LSTM_WIDTH}"],
    "blind": BLIND,
    "estimator": [*BLIND, "estimator.target=critic.base_lin_vel"],
    "groups": [
        *FROM_SCRATCH,
        "reward_groups.task=[track_linear_velocity,track_angular_velocity]",
        "reward_groups.style=rest",
    ],
    "plain": SHORT,
    "smooth": [*SHORT, "ppo.smoothness.form=l2c2"],
    "starts": [*SHORT, f"resets.path={RESULTS / 'falls.npz'}"],
    "pushes": [*SHORT, HARD_PUSHES],
}
RSL_RL = ("rsl_rl_mlp", "rsl_rl_lstm")
NUM_SEEDS = dict.fromkeys([*OURS, *RSL_RL], 3) | {"mlp": 5, "rsl_rl_mlp": 5}

# Each comparison: its cases, and the words that set its episodes. The first case gives the env.
TEN_SECONDS = ["env.episode_length_s=10"]
FINE_TUNED = ["plain", "starts", "pushes"]
COMPARISONS = {
    "compare_mlp": (["mlp", "rsl_rl_mlp", "groups"], TEN_SECONDS),
    "compare_lstm": (["lstm", "rsl_rl_lstm"], TEN_SECONDS),
    "compare_estimator": (["blind", "estimator"], TEN_SECONDS),
    "compare_held_out": (FINE_TUNED, [f"resets.path={RESULTS / 'held_out.npz'}", "env.episode_length_s=2"]),
    "compare_pushed": (FINE_TUNED, [HARD_PUSHES, "seed=2"]),
    "compare_usual": ([*FINE_TUNED, "smooth"], TEN_SECONDS),
}


def isaac_collect(*words):
    subprocess.run([sys.executable, "-m", "isaac_collect", *words], check=True)


def find_falls():
    """The held-out states are from other episodes, and one from each fall."""
    words = "evaluate", f"run={RESULTS / 'walk'}", HARD_PUSHES
    isaac_collect(*words, "episodes=1024", f"failures={RESULTS / 'falls.npz'}")
    isaac_collect(*words, "episodes=512", "seed=1", "steps_before=20", f"failures={RESULTS / 'held_out.npz'}")


def animate():
    """The picture in the README."""
    import imageio_ffmpeg

    video = RESULTS / "walk.mp4"
    command = {"ranges.lin_vel_x": 0.8, "ranges.lin_vel_y": 0, "ranges.ang_vel_z": 0, "debug_vis": "false"}
    words = [f"env.commands.twist.{key}={value}" for key, value in command.items()]
    words += ["env.events.reset_base.params.pose_range.yaw=0.5", "env.viewer.distance=1.2", "env.viewer.elevation=-25"]
    isaac_collect("play", f"run={RESULTS / 'walk'}", f"video={video}", "env.episode_length_s=3", *words)
    to_gif = "fps=25,crop=280:165:20:72,split[a][b];[a]palettegen=32[colours];[b][colours]paletteuse=dither=none"
    gif = CONFIGS.parent / "knowledge_base/figures/go1.gif"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-ss", "1", "-i", video, "-vf", to_gif, gif], check=True)


def train(case, seed):
    run_dir = RESULTS / f"{case}_{seed}"
    if case in RSL_RL:
        train_rsl_rl(run_dir, seed, has_lstm=case == "rsl_rl_lstm")
    else:
        isaac_collect("train", *OURS[case], f"seed={seed}", f"run_dir={run_dir}")


def compare(name):
    cases, words = COMPARISONS[name]
    runs = ",".join(f"{RESULTS / case}_*" for case in cases)
    isaac_collect("compare", f"runs=[{runs}]", *words, f"out={RESULTS / name}")


def train_rsl_rl(run_dir, seed, has_lstm):
    """As mjlab's own training script does, with the settings of walk.yaml. Only the C physics is ours."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_rl_cfg
    from mjlab.utils.os import dump_yaml

    walk = yaml.safe_load((CONFIGS / "walk.yaml").read_text())
    env_cfg = MjlabLoader(walk["task"], env=walk["env"]).config(play=False)
    env_cfg.scene.num_envs = walk["num_envs"]
    env_cfg.seed = seed

    agent = dataclasses.asdict(load_rl_cfg(walk["task"])) | {"seed": seed, "logger": "tensorboard"}
    agent["algorithm"] |= walk["ppo"]
    agent["actor"]["distribution_cfg"]["init_std"] = walk["policy"]["init_std"]
    network = {"hidden_dims": walk["policy"]["hidden_dims"]}
    if has_lstm:
        del env_cfg.observations["actor"].terms["base_lin_vel"]
        network |= {"class_name": "RNNModel", "rnn_type": "lstm", "rnn_hidden_dim": LSTM_WIDTH}
    agent["actor"] |= network
    agent["critic"] |= network
    dump_yaml(run_dir / "params" / "agent.yaml", agent)

    env = ManagerBasedRlEnv(env_cfg, "cpu")
    with c_physics(env):
        runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env, agent["clip_actions"]), agent, str(run_dir), "cpu")
        runner.learn(ITERATIONS, init_at_random_ep_len=True)


if __name__ == "__main__":
    all_steps = ["walk", "animation", "falls", *OURS, *RSL_RL, *COMPARISONS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", choices=all_steps, metavar="step", help=", ".join(all_steps))
    parser.add_argument("--seeds", nargs="+", type=int)
    args = parser.parse_args()
    for step in args.steps or all_steps:
        if step == "walk":
            isaac_collect("train", f"config={CONFIGS / 'walk.yaml'}", f"run_dir={RESULTS / 'walk'}")
        elif step == "animation":
            animate()
        elif step == "falls":
            find_falls()
        elif step in COMPARISONS:
            compare(step)
        else:
            for seed in args.seeds or range(NUM_SEEDS[step]):
                train(step, seed)
