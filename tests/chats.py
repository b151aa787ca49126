"""Made-up conversations, chat templates and a tiny chat model's parts."""

import copy
import json
import random

from support import WORDS
from transformers import TokenizersBackend

# ChatML, as SmolLM2 has it, and the same with the tags that tell transformers where the answers are.
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}TURN{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TURN = "{{ message.content + '<|im_end|>\\n' }}"
UNTAGGED = _CHATML.replace("TURN", _TURN)
TAGGED = _CHATML.replace(
    "TURN",
    "{% if message.role == 'assistant' %}{% generation %}TURN{% endgeneration %}{% else %}TURN{% endif %}",
).replace("TURN", _TURN)


def chat_tokenizer(tokenizer, template=UNTAGGED):
    """A plain copy of an HRopeTokenizer, with a template. Its end of text is not its end of turn."""
    return TokenizersBackend(
        tokenizer_object=copy.deepcopy(tokenizer.backend_tokenizer),
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        extra_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=template,
    )


def chat(seed, exchanges=2, answer=None):
    rng = random.Random(seed)

    def words():
        return " ".join(rng.choices(WORDS.split(), k=rng.randint(3, 6))).capitalize()

    return [
        {"role": role, "content": content}
        for _ in range(exchanges)
        for role, content in (("user", f"{words()}?"), ("assistant", answer or f"{words()}.\n\n{words()}."))
    ]


def save_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
