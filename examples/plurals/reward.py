from difflib import SequenceMatcher


def right_and_brief(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Up to half for looking like the plural alone, and half more for being exactly that."""
    rewards = []
    for text, plural in zip(completions, answer, strict=True):
        reply = text.strip().lower()
        likeness = SequenceMatcher(None, reply, plural).ratio()
        rewards.append(0.5 * likeness + 0.5 * (reply == plural))
    return rewards
