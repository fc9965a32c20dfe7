"""Chat templates in the usual styles, tokenizers for them, and conversations."""

import csv
import itertools
import json
import random

import pyarrow
import pyarrow.parquet

from tests.support import tokenizers
from torchtitan.data.chat.template import ChatTemplate
from torchtitan.data.files.documents import DocumentReader
from torchtitan.data.reading_rules import LATEST_RULES
from torchtitan.data.tokens.encoders import FLAG_BIT, ConversationEncoder
from torchtitan.tokenizers.tiktoken import byte_tokenizer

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
# Short templates for the tokenizer of plain bytes. Each has the habits of one family, and ends an answer with EOS.
STYLES = {
    # As SmolLM2: it knows only roles and content.
    "plain": "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
    # As Llama 3.1: arguments go through tojson, and a message with calls loses its text.
    "tojson": "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    "{% else %}{{ m.content | trim }}{% endif %}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
    # As Qwen3: only the last answer keeps its reasoning, and enable_thinking=false closes the block in the prompt.
    "last thinks": "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:"
    "{% set inline, _, text = m.content.rpartition('</think>') %}{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content or inline.replace('<think>', '') }}</think>{% endif %}{{ text }}"
    "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '<think></think>' if enable_thinking is false }}{% endif %}",
    # As the R1 distills: the prompt opens a thinking block, every answer loses its own, and arguments are text.
    "opens think": "{% for m in messages %}{{ m.role }}:{% if m.content is none %}"
    "{% for c in m.tool_calls %}{{ '(' + c.function.name + ' ' + c.function.arguments + ')' }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>') | last }}{% endif %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:<think>\\n' if add_generation_prompt }}",
    # As Mistral v0.3: the system message and the tools precede the last message, and ids have nine characters.
    "moves system": "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} {{ m.content }}"
    "{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
    "({{ c.id }} {{ c.function | tojson }}){% endfor %}{{ eos_token }}{% else %}[{% if loop.last %}"
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{{ messages[0].content + '|' if messages[0].role == 'system' }}{% endif %}"
    "{{ m.tool_call_id + '=' if m.role == 'tool' }}{{ m.content }}]{% endif %}{% endfor %}",
    # As SmolLM3 and TRL's templates for training: generation blocks.
    "blocks": "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    "{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
}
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


def write_table(path, rows, *, nested_as_json=False):
    """Writes Parquet, Arrow or CSV, with a column for each field that any row has. CSV always holds JSON strings."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = {name: [row.get(name) for row in rows] for name in names}
    if nested_as_json or path.suffix == ".csv":
        for name, values in columns.items():
            columns[name] = [json.dumps(value) if isinstance(value, list | dict) else value for value in values]
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names, *zip(*columns.values(), strict=True)])
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    else:
        table = pyarrow.table(columns)
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
    return path


def read_chat(path, template, rules=LATEST_RULES, *, skip_bad=False, text_field="text"):
    """The reader after a pass, and each example's tokens as text, with ⟦⟧ around the trained ones and $ for EOS."""
    if isinstance(template, str):
        template = ChatTemplate("", {"default": STYLES.get(template, template)}, byte_tokenizer(), None)
    encoder = ConversationEncoder(template, rules)
    reader = DocumentReader(text_field, skip_bad, encoder.convert, rules=rules)
    words = [word for _, array in encoder.encode([reader.read_file(path)]) for word in array.tolist()]
    lengths = words[-1 - 3 * words[-1] : -1 : 3] if words else []
    remaining = iter(words)
    texts = []
    for length in lengths:
        text = ""
        for is_trained, run in itertools.groupby(itertools.islice(remaining, length), lambda word: word >= FLAG_BIT):
            decoded = template.tokenizer.decode_with_special([word % FLAG_BIT for word in run])
            text += f"⟦{decoded}⟧" if is_trained else decoded
        texts.append(text.replace("<|end_of_text|>", "$"))
    return reader, texts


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
