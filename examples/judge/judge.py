"""Another model grades each reply. OPENAI_BASE_URL and OPENAI_API_KEY say where it is served."""

import re

from openai import AsyncOpenAI

# Cohort repeats a call that raises, which a time-out of the client's does.
CLIENT = AsyncOpenAI(timeout=30, max_retries=0)
RUBRIC = "Grade the reply from 0 to 10, for being right and brief. End with `Grade: N`."


async def grade(solution_str: str, extra_info: dict[str, str], model: str) -> float:
    case = f"Question: {extra_info['question']}\n\nReply: {solution_str}"
    response = await CLIENT.chat.completions.create(
        model=model, messages=[{"role": "system", "content": RUBRIC}, {"role": "user", "content": case}]
    )
    grades = re.findall(r"Grade: (10|\d)\b", response.choices[0].message.content or "")
    if not grades:
        raise ValueError("the judge gave no grade")
    return int(grades[-1]) / 10
