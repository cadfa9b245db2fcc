"""Recurrent PPO on one screen: python scripts/rnn_ppo.py [--task Isaac-Cartpole] [--iterations 80]."""

import argparse
import itertools
import time

import torch

import isaac_collect as ic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--task", default="cartpole", help="cartpole, recall, or an Isaac Lab id")
parser.add_argument("--num-envs", "--num_envs", type=int, default=512)
parser.add_argument("--iterations", type=int, default=80)
parser.add_argument("--device", default="auto")
parser.add_argument("--out", default="rnn_ppo_policy.pt", help="where the weights go")
args = parser.parse_args()

torch.manual_seed(0)
torch.backends.cuda.matmul.allow_tf32 = True  # as Isaac Lab and mjlab do
options = {"hide_velocity": True} if args.task == "cartpole" else {}
with ic.launch(args.task, num_envs=args.num_envs, device=args.device, env=options) as env:
    policy = ic.ActorCritic(env, hidden_dims=(64,), rnn="lstm", rnn_hidden_dim=64, normalize_obs=True)
    collector = ic.Collector(env, policy, num_steps=24, stagger=args.task != "recall")
    ppo = ic.PPO(policy, collector.fake_tensordict(), gamma=0.97, entropy_coef=0.0, use_clipped_value_loss=False)

    started = time.perf_counter()
    for iteration, batch in enumerate(itertools.islice(collector, args.iterations), start=1):
        stats = ppo.update(batch)
        episodes = collector.episodes()
        returns = episodes["episode_return"][~episodes["cut_short"]]
        shown = f"{returns.mean():8.2f}" if len(returns) else "       -"
        speed = iteration * batch["steps"].numel() / (time.perf_counter() - started)
        print(f"iteration {iteration:4d}   return {shown}   kl {stats['kl']:.4f}   {speed:,.0f} steps/s")

    torch.save(policy.state_dict(), args.out)
    print(f"The policy's weights are in {args.out}")
