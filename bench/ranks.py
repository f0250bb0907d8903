"""Time two MPI ranks of one thread beside one, on the dense workload. The binary needs `--features mpi`."""

from measure import common_options, run_cohort
from workloads import DENSE

MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n"]


def main() -> None:
    options = common_options(__doc__).parse_args()
    print("| ranks | seconds per step | sampling | update | times faster | optimiser | plan | largest peak |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    alone = None
    for ranks in (1, 2):
        run = run_cohort(DENSE, options, "threads=1", launcher=[*MPIRUN, str(ranks)])
        seconds, sampling, update = (
            run.mean(name) for name in ("seconds", "rollout_seconds", "update_seconds")
        )
        alone = alone or seconds
        print(
            f"| {ranks} | {seconds:.1f} | {sampling:.1f} | {update:.1f} | {alone / seconds:.2f} "
            f"| {run.plan['optimizer_bytes'] / 1e9:.2f} GB | {run.planned_gb:.2f} GB "
            f"| {run.peak_gb:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
