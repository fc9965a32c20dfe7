"""Chat templates in the usual styles, tokenizers for them, and conversations."""

import json
import random

from tests.support import tokenizers

CHATML = """\
{% for message in messages %}
{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
LLAMA_3 = """\
{{- bos_token + '<|start_header_id|>system<|end_header_id|>\\n\\nYear: ' + strftime_now('%Y') | length | string }}
{%- if tools %}{{ tools | tojson }}{% endif %}{{ '<|eot_id|>' }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' + message.content | trim }}
    {%- if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}
"""
MISTRAL = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' %}{% continue %}
    {%- elif message.role == 'user' %}
        {{- '[INST] ' + (messages[0].content + '\\n\\n' if loop.index0 == 1 else '') + message.content + '[/INST]' }}
    {%- elif message.role == 'assistant' %}{{ ' ' + message.content + eos_token }}
    {%- else %}{{ raise_exception('Only user and assistant roles are supported') }}
    {%- endif %}
{%- endfor %}
"""
# Only the last answer keeps its thinking, so a longer conversation does not start as a shorter one does.
QWEN_3 = """\
{%- for message in messages %}
    {%- set thinking = '<think>' + message.reasoning_content | default('') + '</think>' %}
    {%- set is_answer = loop.last and message.role == 'assistant' %}
    {{- '<|im_start|>' + message.role + '\\n' + thinking * is_answer + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
MARKED = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' %}{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}
    {%- else %}{{ message.content + '<|im_end|>' }}{% endif %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
TEMPLATES = {"chatml": CHATML, "llama3": LLAMA_3, "mistral": MISTRAL, "qwen3": QWEN_3, "marked": MARKED}
_MARKERS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[INST]", "[/INST]"]


def write_tokenizer(folder, style, *, with_template=True):
    """Mistral's style goes with a SentencePiece-like tokenizer, which puts a space only before the whole text."""
    tokenizer = tokenizers.metaspace() if style == "mistral" else tokenizers.byte_level(400, ("<s>", "</s>"))
    tokenizer.add_special_tokens(_MARKERS)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    if with_template and style == "llama3":
        files["chat_template.jinja"] = TEMPLATES[style]
    elif with_template:
        settings["chat_template"] = TEMPLATES[style]
    return tokenizers.write_folder(folder, files)


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def conversations(count, seed=0):
    generator, words = random.Random(seed), tokenizers.TEXT[:3000].split()

    def text():
        return " ".join(generator.choices(words, k=generator.randint(1, 3)))

    return [
        talk(*(text() for _ in range(generator.choice([2, 2, 4]))), system=text() if number % 4 == 0 else None)
        for number in range(count)
    ]


def write_rows(path, rows):
    """A row that is a list is a conversation."""
    lines = (json.dumps({"messages": row} if isinstance(row, list) else row) + "\n" for row in rows)
    path.write_text("".join(lines))
    return path


def their_examples(tokenizer, messages):
    """Tokens and labels by transformers alone, for templates whose turns start and end between tokens."""

    def tokens(count, **options):
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    whole = tokens(len(messages))
    labels, turns = [-100] * len(whole), []
    for place in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
        start, through = len(tokens(place, add_generation_prompt=True)), tokens(place + 1)
        labels[start : len(through)] = through[start:]
        turns.append((through, [-100] * start + through[start:]))
    return [(whole, labels)] if all(whole[: len(through)] == through for through, _ in turns) else turns
