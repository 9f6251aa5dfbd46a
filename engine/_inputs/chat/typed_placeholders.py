"""Moves a message's images to the placeholders that are typed in its text. A text worker runs it.

The users of some OCR models write the placeholder themselves, and attach the image beside it:

    given      ["<image>Multi page parsing.", image, image]
    returned   [image, image, "Multi page parsing."]

Each placeholder takes the next image, and the last takes all that are left. The images keep their
order. In a message without images, a placeholder stays text.
"""

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.content import Chat, Content, text_part


def place_images(chat: Chat, placeholder: str) -> Chat:
    """Return the chat with its images moved. `placeholder` is escaped, as the chat's text is."""
    return [
        message | {"content": _place_in_message(message["content"], placeholder, index)}
        for index, message in enumerate(chat)
    ]


def _place_in_message(content: Content, placeholder: str, message_index: int) -> Content:
    # A template leaves an image that `is_placed` where it is.
    images = [part | {"is_placed": True} for part in content if part["type"] != "text"]
    text = "\n".join(part["text"] for part in content if part["type"] == "text")
    num_placeholders = text.count(placeholder)
    if not (images and num_placeholders):
        return content
    if num_placeholders > len(images):
        raise InvalidRequestError(
            f"its text has {num_placeholders} image placeholders, but it has images for only "
            f"{len(images)}",
            f"messages[{message_index}].content",
        )

    *texts_before_images, last_text = text.split(placeholder)
    placed: Content = []
    for text_before, image in zip(texts_before_images, images, strict=False):
        if text_before:
            placed.append(text_part(text_before))
        placed.append(image)
    placed += images[num_placeholders:]
    if last_text:
        placed.append(text_part(last_text))
    return placed
