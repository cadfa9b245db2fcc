"""Checks the CUDA path in one go, and writes gpu-report/report.md."""

import argparse
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from torch import nn

import isaac_collect as ic
from benchmarks.measure import DEVICE, hardware, seconds, table
from isaac_collect.cli.main import main
from isaac_collect.graphs.executor import Executor
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.train.run_folder import RunFolder

ON_GPU = DEVICE.type == "cuda"
ROOT = Path(__file__).parents[1]


def tests():
    files = [
        f"tests/test_{name}.py" for name in ("collector", "ppo", "graphs", "resets", "nonfinite", "cuda", "compile")
    ]
    chosen = ["-m", "cuda", "-n", "8"] if ON_GPU else ["-k", "test_a_fixed_input"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen, *files], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-20_000:]
    return result.stdout.splitlines()[-1]


def training():
    sizes = (
        ["task=cartpole", "num_envs=4096"]
        if ON_GPU
        else ["task=cartpole", "num_envs=128", "iterations=50", "policy.rnn_hidden_dim=16"]
    )
    with tempfile.TemporaryDirectory() as folder:
        assert main(["train", *sizes, "policy=lstm", "env.hide_velocity=true", f"run_dir={folder}"]) == 0
        lines = RunFolder(folder).metrics()
    last = lines[-1]
    assert last["episode_return"] >= (180 if ON_GPU else 100), last
    error = max(line["first_ratio_error"] for line in lines)
    speed = f"{last['steps_per_second']:,.0f} steps/s"
    return f"{sizes[1]}: return {last['episode_return']:.1f}, {speed}, first_ratio_error up to {error:.1e}"


def memory():
    env = ic.make("cartpole", 4096 if ON_GPU else 4, DEVICE)
    policy = ic.ActorCritic(env, (8,), "gru", 8)
    collector = ic.Collector(env, policy, 4)
    ppo, used = ic.PPO(policy, collector.fake_tensordict(), num_learning_epochs=1, num_mini_batches=1), []
    for _ in range(200):
        ppo.update(collector.collect())
        used.append(torch.cuda.memory_allocated() if ON_GPU else 0)
    assert used[-1] <= used[10], used
    return f"{used[10]:,} bytes after 10 iterations, {used[-1]:,} after 200" if ON_GPU else "not measured without a GPU"


def scan_beside_cudnn():
    """Forward and backward through one network. cuDNN cannot clear memory in mid-sequence, so it has less to do."""
    envs, width, rows = (256, 256, []) if ON_GPU else (2, 8, [])
    for steps in (24, 512):
        for layers in (1, 2):
            ours, theirs = Recurrent("lstm", 48, width, layers).to(DEVICE), nn.LSTM(48, width, layers).to(DEVICE)
            x, is_init = torch.randn(steps, envs, 48, device=DEVICE), torch.rand(steps, envs, device=DEVICE) < 0.02

            def scan(ours=ours, x=x, is_init=is_init):
                out = unroll_together([ours], [x], [ours.fresh_memory(envs)], is_init, compile=ON_GPU)[0]
                torch.autograd.grad(out.sum(), list(ours.parameters()))

            def fused(theirs=theirs, x=x):
                torch.autograd.grad(theirs(x)[0].sum(), list(theirs.parameters()))

            executor = Executor("auto", DEVICE, compile=False)
            executor.ensure(lambda scan=scan: {"scan": scan})
            rows.append(
                [
                    steps,
                    layers,
                    *(f"{1e3 * min(seconds(f) for _ in range(3)):.1f}" for f in (executor.graphs["scan"], fused)),
                ]
            )
    return table(["Steps", "Layers", "Our scan, ms", "torch.nn.LSTM, ms"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU, run the steps small on the CPU, then fail"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    args = parser.parse_args()
    no_gpu = "No GPU was found, so nothing about CUDA was checked."
    if not ON_GPU and not args.rehearse:
        sys.exit(f"{no_gpu} To try the other steps on the CPU: make gpu-check ARGS=--rehearse")
    report, failed = (
        [f"# GPU check\n\n{hardware()}; CUDA {torch.version.cuda}" + ("" if ON_GPU else f"\n\n{no_gpu}")],
        False,
    )
    args.out.mkdir(parents=True, exist_ok=True)
    for step in (training, memory, scan_beside_cudnn, tests):
        try:
            report.append(f"## {step.__name__}: passed\n\n{step()}")
        except Exception:
            report.append(f"## {step.__name__}: FAILED\n\n```\n{traceback.format_exc()}```")
            failed = True
        (args.out / "report.md").write_text("\n\n".join(report) + "\n")
    print("\n\n".join(report))
    sys.exit("Some steps failed." if failed else None if ON_GPU else no_gpu)
