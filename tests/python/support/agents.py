"""Small chat templates with tools and reasoning, one for each style of call, and tiny random models that have them."""

from support.checkpoints import TOKENS, edit_json, write_checkpoint

# A call in each style, as the models' makers document it. `name` and `arguments` are the template's variables.
_CALLS = {
    "qwen": '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>',
    "qwen3coder": (
        "<tool_call>\n<function={{ name }}>\n{% for key, value in arguments | items %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "internlm": (
        '<|action_start|><|plugin|>\n{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}<|action_end|>'
    ),
    "llama3": '{# Environment: ipython #}{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}',
}
STYLES = list(_CALLS)

# How a prompt ends: the model cannot reason, may open with <think>, or finds it open.
_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_ENDINGS = {None: "", "may": _OFF + "{% endif %}", "open": _OFF + "{% else %}<think>\n{% endif %}"}

# As in the real vocabularies, some marks are special tokens and some are not. The last few straddle marks.
_SPECIAL = ["<|action_start|>", "<|plugin|>", "<|action_end|>", "<|python_tag|>", "<|eom_id|>"]
_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n</parameter>\n", ">\n\n", "}}"]
MARKS = {text: token for token, text in enumerate(_SPECIAL + _PLAIN, TOKENS)}


def template(style="qwen", thinking=None):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls %}{{ '\\n' if message.content or not loop.first }}"
        "{% set name, arguments = call.function.name, call.function.arguments %}" + _CALLS[style] + "{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + _ENDINGS[thinking]
        + "{% endif %}"
    )


def write_agent(folder, chat_template):
    folder = write_checkpoint(folder, num_hidden_layers=1, max_position_embeddings=8192).folder
    added = {token: {"content": text, "special": text in _SPECIAL} for text, token in MARKS.items()}
    edit_json(folder / "tokenizer_config.json", chat_template=chat_template, added_tokens_decoder=added)
    return folder


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name} | ({"parameters": parameters} if parameters else {})}


def record(*optional, **properties):
    """The schema of an object with just these properties."""
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def regex_format(pattern):
    return {"type": "regex_schema", "regex_schema": pattern}
