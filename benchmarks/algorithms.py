"""An iteration with symmetry, with RND and of distillation: rsl_rl's runner, with its own learn() and with ours."""

import argparse
import contextlib
import copy
import io
import statistics
import warnings
from dataclasses import replace

import rsl_rl.runners
import torch

import isaac_collect.rsl_rl
from benchmarks.measure import DEVICE, ON_GPU, hardware, interleaved, spread, table, use_tf32
from benchmarks.peer_rsl_rl import RslEnv, model_config
from benchmarks.workloads import WORKLOADS, DriftEnv

SIZES = {"small": WORKLOADS["small-mlp"], "legged": replace(WORKLOADS["legged-mlp"], envs=4096 if ON_GPU else 512)}
GAUSSIAN = {"distribution_cfg": {"class_name": "GaussianDistribution"}}


def mirror(env, obs, actions):
    def both(x):
        return torch.cat([x, -x.flip(1)])

    return None if obs is None else obs.apply(both, batch_size=[2 * len(obs)]), None if actions is None else both(
        actions
    )


def configs(w):
    mlp, lstm = model_config(w.hidden), model_config(w.hidden, "lstm", w.hidden[0])
    symmetry = {"use_data_augmentation": True, "use_mirror_loss": True, "mirror_loss_coeff": 0.1}
    rnd = {"weight": 1.0, "num_outputs": 8, "predictor_hidden_dims": [-1], "target_hidden_dims": [-1]}
    rnd |= {"state_normalization": True, "reward_normalization": True}
    ppo, taught = {"actor": mlp | GAUSSIAN, "critic": mlp}, {"teacher": mlp | GAUSSIAN}
    taught["algorithm"] = {"class_name": "Distillation", "gradient_length": 12, "num_learning_epochs": 2}
    return {
        "Symmetry": ppo
        | {"algorithm": {"class_name": "PPO", "symmetry_cfg": symmetry | {"data_augmentation_func": mirror}}},
        "RND": ppo | {"algorithm": {"class_name": "PPO", "rnd_cfg": rnd}},
        "Distillation, MLP": taught | {"student": mlp | GAUSSIAN},
        "Distillation, LSTM": taught | {"student": lstm | GAUSSIAN},
    }


def learning(library, config, w, iterations, *settings):
    env, kind = RslEnv(DriftEnv(w, str(DEVICE))), "DistillationRunner" if "student" in config else "OnPolicyRunner"
    env.unwrapped, env.step_dt, env.episode_length_buf = env, 0.02, env.env.episode_length_buf
    groups = {name: ["policy"] for name in ("actor", "critic", "student", "teacher", "rnd_state")}
    config = copy.deepcopy(config) | {"num_steps_per_env": w.steps, "obs_groups": groups, "check_for_nan": False}
    runner = getattr(library, kind)(env, config | {"isaac_collect": ["final_obs=off", *settings]}, None, str(DEVICE))
    runner.alg.teacher_loaded = True
    return lambda: runner.learn(iterations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--compile", action="store_true", help="also time ours with compile=true")
    parser.add_argument("--tiny", action="store_true", help="only to show that the code works")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    use_tf32()
    rows = []
    for size in args.sizes[:1] if args.tiny else args.sizes:
        w, count = (replace(SIZES[size], envs=4), 1) if args.tiny else (SIZES[size], 3 if size == "small" else 1)
        for name, config in configs(w).items():
            with contextlib.redirect_stdout(io.StringIO()):
                works = [learning(library, config, w, count) for library in (rsl_rl.runners, isaac_collect.rsl_rl)]
                works += [learning(isaac_collect.rsl_rl, config, w, count, "compile=true")] if args.compile else []
                theirs, *ours = (
                    times[1:] for times in interleaved(dict(enumerate(works)), 2 if args.tiny else 8).values()
                )
            speedups = [f"{statistics.median(a / b for a, b in zip(theirs, own)):.2f}" for own in ours]
            rows.append([name, size, spread(theirs, 1e3 / count), spread(ours[0], 1e3 / count), *speedups])
    header = ["Algorithm", "Size", "rsl_rl, ms", "Ours, ms", "Speed-up", *["Compiled"] * args.compile]
    print(hardware(), table(header, rows), sep="\n\n")
