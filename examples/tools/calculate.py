from typing import Literal


def calculate(a: int, sign: Literal["+", "-", "*"], b: int) -> int:
    """Adds, subtracts or multiplies two numbers.

    Args:
        a: The first number.
        sign: What to do with them.
        b: The second number.
    """
    return {"+": a + b, "-": a - b, "*": a * b}[sign]
