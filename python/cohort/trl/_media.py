"""Images, video and audio in a row, which TRL would show to a model with a vision tower."""

import re
from collections.abc import Mapping
from typing import Any

from cohort._binary import Error
from cohort._inputs import Row

# TRL takes whatever these hold for images.
IMAGE_COLUMNS = ("image", "images")
MESSAGE_COLUMNS = ("prompt", "completion", "messages", "conversations")
NOUNS = {"image": "an image", "video": "a video", "audio": "audio"}


def refuse_media(row: Row, where: str) -> None:
    """The trainer checks its data too, but it gets only some columns, and only what fits into JSON."""
    for column in IMAGE_COLUMNS:
        if column in row:
            raise refusal(f"{where} has the column `{column}`", "remove it if the text is enough")
    for column in MESSAGE_COLUMNS:
        messages = row.get(column)
        for message in messages if isinstance(messages, list) else []:
            if medium := medium_in(message):
                raise refusal(
                    f"`{column}` in {where} holds {NOUNS[medium]}", f"remove the {medium} from the message"
                )


def medium_in(message: Any) -> str | None:
    """By the type of a part, such as `image_url` or `input_audio`."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list):
        return None
    kinds = " ".join(str(part.get("type")) for part in parts if isinstance(part, Mapping))
    found = re.search("|".join(NOUNS), kinds)
    return found[0] if found else None


def refusal(cause: str, fix: str) -> Error:
    return Error(
        f"{cause}, but Cohort trains on text alone and gives a model no images, video or audio; {fix}, "
        "or put what it conveys into words"
    )
