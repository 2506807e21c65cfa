"""A prompt's blocks as the local model's tokens."""

from array import array
from itertools import accumulate

from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.providers.prompt import Layout, Prompt

_PLAIN_TEMPLATE = ChatTemplate(
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "assistant:"
)
_HOLE = "CONTENT-GOES-HERE"


class Layouter:
    """Encodes each block on its own, so that its tokens never depend on markers or on what follows.

    A chat template cannot be given the whole prompt: many ignore tools, and none says where a block
    ends. So it is asked only for the text that goes between one role's turn and the next.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.chat_template or _PLAIN_TEMPLATE

        def gaps(*roles: str) -> list[str]:
            text = template.render([{"role": role, "content": _HOLE} for role in roles])
            if len(found := text.split(_HOLE)) != len(roles) + 1:
                raise ValueError("this model's chat template drops or repeats messages")
            return found

        start, to_assistant, back_to_user, self.opening = gaps("user", "assistant", "user")
        self.tokenizer, self.why_no_system = tokenizer, ""
        self.between = {
            ("", "user"): start,
            ("", "assistant"): start + to_assistant,
            ("user", "assistant"): to_assistant,
            ("assistant", "user"): back_to_user,
        }
        try:
            self.between["", "system"], to_user, *_ = gaps("system", "user", "assistant", "user")
        except ValueError as error:
            self.why_no_system = str(error)
        else:
            self.between["system", "user"] = to_user
            self.between["system", "assistant"] = to_user + to_assistant

    def __call__(self, prompt: Prompt, *, continue_reply: bool) -> tuple[list[int], Layout]:
        """With `continue_reply`, a last turn that is the assistant's is left open."""
        pieces, speaking = [], ""
        for block in prompt.blocks:
            # Tools are part of the system's turn. Their results, and later system text, the user's.
            role = "assistant" if block.role == "assistant" else "user"
            role = role if block.section == "messages" else "system"
            if role == "system" and self.why_no_system:
                raise ValueError(
                    f"{block.path}: the local model takes no system text or tools, "
                    f"since {self.why_no_system}"
                )
            frame = "\n" if role == speaking else self.between[speaking, role]
            pieces.append(self.tokenizer.encode_framed(frame, block.text))
            speaking = role
        ends = list(accumulate(map(len, pieces)))
        if not (continue_reply and speaking == "assistant"):
            frame = self.between.get((speaking, "user"), "") + self.opening
            pieces.append(self.tokenizer.encode_framed(frame, ""))
        tokens = [token for piece in pieces for token in piece]
        content = array("I", tokens)
        return tokens, Layout(ends, len(tokens), content.tobytes(), content.itemsize)
