"""The CPU backend on 1 to 16 threads. Their number must change the speed, and nothing else."""

from gpu_stages.trial import Trial

# The two that the target compares come first, in case time runs out.
COUNTS = [16, 1, 8, 4, 2]


def run(trial: Trial) -> None:
    model = trial.model(trial.scale.cpu_shape)
    workload = trial.workload(prompts=4, max_tokens=16, steps=2, device="cpu")
    runs = {}
    for count in COUNTS:
        runs[count] = trial.train(f"on-{count}", model, workload, f"threads={count}").warm()
        seconds = runs[count].mean("seconds")
        trial.record(**{f"seconds_on_{count}": seconds})
        if count == 1:
            trial.aim("times_faster_on_16", seconds / runs[16].mean("seconds"), least=10)
        # The second step's log-probabilities show the first one's update.
        is_same = runs[count].rollouts == runs[16].rollouts
        trial.require(is_same, f"{count} threads give other tokens or log-probabilities than 16")
