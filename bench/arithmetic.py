"""The least arithmetic that a step needs, and the most that the machine can do."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# What `cohort doctor` times: SmolLM2-135M's count of each matrix, and its tokens, outputs and inputs.
MATRICES = {
    "qkv": (30, 1120, 960, 576),
    "attention_out": (30, 1120, 576, 576),
    "gate_up": (30, 1120, 3072, 576),
    "down": (30, 1120, 576, 1536),
    "head": (1, 512, 49152, 576),
}


def feed_forward_size(config: dict[str, Any]) -> int:
    """A token's multiplications in one layer. Of experts, only those that it goes to count."""
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    used = width * config.get("num_experts_per_tok", 1) + config.get("shared_expert_intermediate_size", 0)
    return int(3 * used * config["hidden_size"])


def delta_net_size(config: dict[str, Any]) -> int:
    """The projections, and three products with the state: by the key, to write, and by the query."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return int(config["hidden_size"] * (2 * keys + 3 * values) + 3 * config["linear_key_head_dim"] * values)


@dataclass(frozen=True)
class Sizes:
    """A token's multiplications: `body`, `head`, and `attention` for each token that it sees."""

    body: int
    head: int
    attention: int

    @staticmethod
    def of(config: dict[str, Any]) -> "Sizes":
        layers = config["num_hidden_layers"]
        recurrent = config.get("layer_types", []).count("linear_attention")
        hidden = config["hidden_size"]
        head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
        q = head_dim * config["num_attention_heads"]
        kv = head_dim * config["num_key_value_heads"]
        # The models with recurrent layers also project a gate for attention's output.
        attention = hidden * ((3 if recurrent else 2) * q + 2 * kv)
        body = (layers - recurrent) * attention + layers * feed_forward_size(config)
        body += recurrent * delta_net_size(config) if recurrent else 0
        return Sizes(body, head=hidden * config["vocab_size"], attention=2 * (layers - recurrent) * q)

    def forward_flops(self, rows: Iterable[dict[str, Any]]) -> int:
        """For lines of rollouts.jsonl. What they share counts once.

        A backward pass needs twice this. Under an adapter the weights get no gradient, so it needs half that.
        """
        nodes: dict[tuple[int, int], int] = {}
        predicting, seen = set(), 0
        for row in rows:
            node = -1
            for position, token in enumerate(row["prompt_ids"] + row["completion_ids"][:-1], start=1):
                seen += 0 if (node, token) in nodes else position
                node = nodes.setdefault((node, token), len(nodes))
                if position >= len(row["prompt_ids"]):
                    predicting.add(node)
        return 2 * (len(nodes) * self.body + len(predicting) * self.head + seen * self.attention)


@dataclass(frozen=True)
class Doctor:
    """What `cohort doctor` measured on the CPU, in FLOP/s and bytes a second."""

    threads: int
    path: str
    peak: float
    bandwidth: float
    # By the matrix and the product, such as ("down", "forward").
    products: dict[tuple[str, str], float]

    @staticmethod
    def run(cohort: str, path: str = "") -> "Doctor | None":
        """None if the processor lacks that instruction set."""
        environment = os.environ | ({"COHORT_CPU": path} if path else {})
        done = subprocess.run([cohort, "doctor"], env=environment, stdout=subprocess.PIPE, text=True)
        text = done.stdout.partition("\nGPU")[0]
        limits = re.search(
            r"(\d+) threads? with (\w+).*peak: (\S+) GFLOP/s; memory: (\S+) GB/s", text, re.DOTALL
        )
        if not limits:
            return None
        lines = re.findall(r"(\w+), (forward|\w+ gradient) .* ms +(\S+) GFLOP/s", text)
        products = {(matrix, product): 1e9 * float(rate) for matrix, product, rate in lines}
        return Doctor(int(limits[1]), limits[2], 1e9 * float(limits[3]), 1e9 * float(limits[4]), products)
