"""Walkers in EnvPool: `values` tries value normalisation on Hopper, and `ant` trains a quadruped beside rsl_rl."""

import argparse
import json

import numpy as np
import torch
from matplotlib.figure import Figure

import isaac_collect as ic
from benchmarks.learning import COLOURS, RESULTS, PlainEnv, clock, scored
from benchmarks.measure import FIGURES, table
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer

BOTH = {"steps": 64, "hidden_dims": (64, 64), "normalize_obs": True, "entropy_coef": 0.0}
UNCLIPPED = {"use_clipped_value_loss": False}
# case: the task, env steps, seeds, and each contender's settings
CASES = {
    "values": ("Hopper-v5", 400_000, 5, {"off": {}, "on": {"normalize_value": True}, "off, unclipped": UNCLIPPED}),
    "ant": ("Ant-v5", 1_600_000, 1, dict.fromkeys(("ours", "rsl_rl"), UNCLIPPED)),
}
NUM_ENVS = 64


class SameStep:
    """EnvPool with Isaac Lab's contract. Its own reset takes a step, which rsl_rl would learn from."""

    device = "cpu"

    def __init__(self, task, num_envs, seed, **options):
        import envpool

        if task.startswith("Ant"):
            options["use_contact_force"] = False
        self.pool = envpool.make(task, "gymnasium", num_envs=num_envs, num_threads=1, seed=seed, **options)
        self.num_envs, self.single_action_space = num_envs, self.pool.action_space

    def reset(self):
        return {"policy": torch.tensor(self.pool.reset()[0]).float()}, {}

    def step(self, action):
        final, reward, *flags, _ = self.pool.step(action.clamp(-1, 1).double().numpy())
        obs, ended = final.copy(), np.flatnonzero(flags[0] | flags[1]).astype(np.int32)
        if len(ended):
            fresh, info = self.pool.reset(ended)
            obs[info["env_id"]] = fresh
        obs, final, reward = (torch.tensor(x).float() for x in (obs, final, reward))
        return {"policy": obs}, reward, *map(torch.tensor, flags), {"final_obs": {"policy": final}}


def train(case, name, seed):
    task, total, _, contenders = CASES[case]
    env = ic.wrap(SameStep(task, NUM_ENVS, seed))
    with scored(env, False) as returns:
        torch.manual_seed(seed)
        settings = BOTH | contenders[name]
        trainer = RslTrainer(PlainEnv(env), **settings) if name == "rsl_rl" else OurTrainer(env, seed=seed, **settings)
        curve, started = [], clock()
        for steps in range(0, total, per_iteration := NUM_ENVS * BOTH["steps"]):
            trainer.collect()
            trainer.update()
            curve.append([steps + per_iteration, clock() - started, np.mean(returns[-NUM_ENVS:] or [0.0])])
            if len(curve) % 49 == 0:
                print("{} {} {}: {:,} steps, {:.0f} s, return {:.4g}".format(case, name, seed, *curve[-1]), flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"walker-{case}_{name}_{seed}.json").write_text(json.dumps(curve))
    if name == "ours":
        torch.save(trainer.policy.state_dict(), RESULTS / "ant.pt")


def report():
    figure, rows = Figure(figsize=(7, 2.6), layout="constrained"), []
    panels = figure.subplots(1, 2, sharey=True)
    for case, (*_, contenders) in CASES.items():
        for name in contenders:
            runs = np.array([json.loads(f.read_text()) for f in sorted(RESULTS.glob(f"walker-{case}_{name}_*"))])
            if not len(runs):
                continue
            finals = runs[:, -runs.shape[1] // 10 :, 2].mean(1)
            scores = ", ".join(f"{x:.0f}" for x in finals), f"{finals.mean():.0f}", f"{runs[:, -1, 1].mean():.0f}"
            rows.append([case, name, *scores])
            for column, (axes, label) in enumerate(zip(panels, ("env steps", "seconds"))) if case == "ant" else ():
                axes.plot(runs[..., column].mean(0), runs[..., 2].mean(0), color=COLOURS[name], label=name)
                axes.set(xlabel=label)
    if panels[0].lines:
        panels[0].set(ylabel="return on Ant")
        panels[0].legend()
        figure.savefig(RESULTS / "ant.png", dpi=100)
    print(table(["Case", "", "Return, last tenth, by seed", "Mean", "Seconds"], rows))


@torch.no_grad()
def animation():
    """It needs OpenGL. Without a display, set MUJOCO_GL=osmesa."""
    import gymnasium
    from PIL import Image

    env = gymnasium.make(
        "Ant-v5",
        include_cfrc_ext_in_observation=False,
        render_mode="rgb_array",
        camera_name="track",
        width=240,
        height=180,
    )
    policy = ic.ActorCritic(SameStep("Ant-v5", 2, 0), BOTH["hidden_dims"], normalize_obs=True)
    policy.load_state_dict(torch.load(RESULTS / "ant.pt"))
    obs, frames = env.reset(seed=0)[0], []
    for step in range(80):
        obs, *_, info = env.step(policy.actor.step(torch.tensor(obs)[None].float(), None)[0][0].clamp(-1, 1).numpy())
        frames += [Image.fromarray(env.render()).quantize(32)] if step >= 30 else []
    env.close()
    frames[0].save(FIGURES / "ant.gif", save_all=True, append_images=frames[1:], duration=50, loop=0, optimize=True)
    print(f"It went {info['x_position']:.1f} m in 4 s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*CASES, "report", "animation"])
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--only", nargs="+", help="some of the contenders")
    args = parser.parse_args()
    for part in args.parts:
        if part not in CASES:
            report() if part == "report" else animation()
            continue
        for seed in args.seeds or range(CASES[part][2]):
            for name in args.only or CASES[part][3]:
                train(part, name, seed)
