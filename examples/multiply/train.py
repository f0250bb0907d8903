import cohort

rows = [{"prompt": f"What is {n} * 3?", "product": n * 3} for n in range(200)]


def ends_with_product(completions: list[str], product: list[int]) -> list[float]:
    pairs = zip(completions, product, strict=True)
    return [float(text.rstrip(".").endswith(f" {right}")) for text, right in pairs]


run = cohort.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    data={"train": rows, "holdout": 0.2},
    reward=ends_with_product,
    rollout={"max_tokens": 16},
    optimizer={"lr": 1e-5},
    steps=5,
    output="runs/multiply",
)
print(run.generate("What is 7 * 3?", rollout={"temperature": 0}))
