"""Seeded random conversations with tools, reasoning, weights and system messages, in every file format.

Each piece of a conversation has a word of its own, such as "R7x", whose letter says what it is. Awkward text follows.
"""

import itertools
import json

from tests.support.chat import write_rows, write_table

AWKWARD = ["", "", ' "é" ', ", 日本;\nx", " \\n {'a': [1]}", " <|begin_of_text|>", "\t|🙂\n"]


def random_row(generator):
    numbers = itertools.count()

    def text(letter):
        return f"{letter}{next(numbers)}x{generator.choice(AWKWARD)}"

    def answer(has_calls):
        message = {"role": "assistant", "content": text("A") if not has_calls or generator.random() < 0.3 else ""}
        place = generator.choice(["none", "field", "inline"])
        if place == "field":
            message["reasoning_content"] = text("R")
        elif place == "inline" and message["content"]:
            message["content"] = f"<think>{text('R')}</think>{message['content']}"
        for number in range(generator.randint(1, 2) * has_calls):
            arguments = {"port": text("C")} | ({"day": generator.randrange(9)} if generator.random() < 0.5 else {})
            function = {"name": f"C{next(numbers)}x", "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": f"call_{number:04}", "function": function})
        return message | generator.choice([{}, {}, {"weight": 1}, {"weight": 0}])

    messages = [{"role": "system", "content": text("S")}] if generator.random() < 0.4 else []
    has_tools = generator.random() < 0.5
    for _ in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": text("U")})
        if has_tools and generator.random() < 0.6:
            messages.append(answer(has_calls=True))
            for call in messages[-1]["tool_calls"]:
                messages.append({"role": "tool", "content": text("T"), "tool_call_id": call["id"]})
        messages.append(answer(has_calls=False))
    row = {"messages": messages}
    if has_tools:
        row["tools"] = [{"type": "function", "function": {"name": "D99x", "description": text("D")}}]
    if generator.random() < 0.2:
        row["chat_template_kwargs"] = {"enable_thinking": False}
    return row


def respelled(row):
    """The same row with ShareGPT's keys, the system message in its own field, and weights and arguments as text."""
    row = json.loads(json.dumps(row))
    messages = row.pop("messages")
    if messages[0]["role"] == "system":
        row["system"] = messages.pop(0)["content"]
    for message in messages:
        role = message.pop("role")
        message |= {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": message.pop("content")}
        if "weight" in message:
            message["weight"] = str(message["weight"])
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return row | {"conversations": messages}


def write_every_format(folder, rows):
    other = [respelled(row) for row in rows]
    (folder / "a.json").write_text(json.dumps(other, indent=1))
    return [
        write_rows(folder / "a.jsonl", rows),
        folder / "a.json",
        write_table(folder / "a.parquet", rows),
        write_table(folder / "b.parquet", rows, nested_as_json=True),
        write_table(folder / "a.arrow", other),
        write_table(folder / "a.csv", rows),
        write_table(folder / "b.csv", other),
    ]
