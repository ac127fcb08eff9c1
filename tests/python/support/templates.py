"""Chat templates for tests."""

# As Qwen's does, it opens the reasoning in the generation prompt, and drops all reasoning before the last question.
FORGETS_REASONING = """\
{%- set questions = messages | selectattr('role', 'eq', 'user') | list | length %}
{%- set seen = namespace(questions=0) %}
{%- if tools %}{{ '<|im_start|>system\\n' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {%- set seen.questions = seen.questions + (m.role == 'user') %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and seen.questions == questions %}
        {{- '<think>\\n' + m.get('reasoning_content', '') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' if add_generation_prompt }}"""
