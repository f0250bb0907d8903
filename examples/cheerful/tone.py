"""Another model says whether a reply is cheerful. OPENAI_BASE_URL and OPENAI_API_KEY say where it runs."""

import math

from openai import AsyncOpenAI

# Cohort repeats a call that fails, so the client need not.
CLIENT = AsyncOpenAI(timeout=50, max_retries=0)


async def cheerful(solution_str: str) -> float:
    """How sure the judge is that the answer is yes, from 0 to 1."""
    question = f'"{solution_str}"\n\nIs this text cheerful? Answer yes or no.'
    response = await CLIENT.chat.completions.create(
        model="judge",
        messages=[{"role": "user", "content": question}],
        max_tokens=1,
        temperature=0,
        logprobs=True,
    )
    verdict = response.choices[0].logprobs.content[0]
    certainty = math.exp(verdict.logprob)
    match verdict.token.strip().lower():
        case "yes":
            return certainty
        case "no":
            return 1 - certainty
    raise ValueError(f"the judge said {verdict.token!r}")
