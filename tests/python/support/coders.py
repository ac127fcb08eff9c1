"""A server for the tests of the coding tools' APIs, and ways to disturb their requests."""

import contextlib
import copy
import json

from support.checkpoints import edit_json, write_checkpoint
from support.servers import saying, serving

import turbo

SESSION_LEN = 2048
# As strict as Qwen3.5's: it refuses a late system message, arguments that are no object, and efforts but its own.
TEMPLATE = (
    "{% if tools %}Tools for <tool_call>: {{ tools | map(attribute='function') | list | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('late system message') }}{% endif %}"
    "[{{ message.role }}{% if message.tool_call_id %} {{ message.tool_call_id }}{% endif %}]"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "({{ call.id }} {{ call.function.name }}"
    "{% for name, value in call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %})"
    "{% endfor %}|{% endfor %}"
    "{% if add_generation_prompt %}[assistant"
    "{% if enable_thinking is defined %} thinking={{ enable_thinking }}{% endif %}"
    "{% if reasoning_effort is defined %}"
    "{% if reasoning_effort not in ['low', 'xhigh'] %}{{ raise_exception('unknown effort') }}{% endif %}"
    " effort={{ reasoning_effort }}{% endif %}]{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@contextlib.contextmanager
def serving_coder(folder):
    edit_json(
        write_checkpoint(folder, max_position_embeddings=SESSION_LEN).folder / "tokenizer_config.json",
        chat_template=TEMPLATE,
    )
    with turbo.Engine(folder, device="cpu", max_batch_size=2, threads=1) as engine, serving(engine) as server:
        yield server


def call(name, **arguments):
    """As the model writes one."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt_of(server, path, **body):
    with saying(server.service.engine, "") as prompts:
        server.ask(path, **body)
    return prompts[0]


def functions_in(prompt):
    return json.loads(prompt.partition("\n")[0].removeprefix("Tools for <tool_call>: "))


def spoiled(body):
    """Copies of `body`, each with one value, at any depth, swapped for one of another type."""

    def places(value, path):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield path, key
            yield from places(value[key], (*path, key))

    for path, key in places(body, ()):
        for wrong in (None, float("nan"), "\ud800", [[]], {"type": {}}):
            inner = changed = copy.deepcopy(body)
            for step in path:
                inner = inner[step]
            inner[key] = wrong
            yield changed


def post(server, path, body):
    """Unlike httpx, this sends NaN and lone surrogates."""
    return server.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
