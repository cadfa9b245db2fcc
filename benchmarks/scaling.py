"""How time and memory grow with the envs and with the steps."""

from dataclasses import replace

from benchmarks.measure import DEVICE, hardware, peak_bytes, seconds, table
from benchmarks.ours import OurTrainer
from benchmarks.workloads import WORKLOADS, DriftEnv

if __name__ == "__main__":
    small = WORKLOADS["small-gru"]
    cases = [("MLP 32x32", replace(WORKLOADS["small-mlp"], envs=n), 1) for n in (256, 4096, 65536)]
    cases += [("2 LSTM layers of 32", replace(small, envs=128, steps=t, rnn="lstm"), 2) for t in (24, 128, 512)]
    rows = []
    for label, w, layers in cases:
        trainer = OurTrainer(DriftEnv(w, str(DEVICE)), w.steps, w.hidden, w.rnn, w.rnn_size, layers)

        def iteration(trainer=trainer):
            trainer.collect()
            trainer.update()

        memory = trainer.collector._batch.bytes() + peak_bytes(iteration)
        time, samples = min(seconds(iteration) for _ in range(1 if w.envs * w.steps > 50_000 else 3)), w.envs * w.steps
        rows.append(
            [label, w.envs, w.steps, f"{1e3 * time:.0f}", f"{1e6 * time / samples:.1f}", f"{memory / samples:.0f}"]
        )
    print(
        hardware(),
        table(["Policy", "Envs", "Steps", "Iteration, ms", "µs per sample", "Bytes per sample"], rows),
        sep="\n\n",
    )
