"""Small tokenizers for each family's control tokens, with templates of our own in its format."""

import json

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

CONTROLS = {
    "kimi": [
        *("<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"),
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"),
        *("<|tool_call_argument_begin|>", "<|tool_call_end|>", "<think>", "</think>", "[EOS]"),
    ],
    "qwen3": [
        *("<|im_end|>", "<|im_start|>", "<think>", "</think>"),
        *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    ],
    "llama": [
        *("<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
        *("<|python_tag|>", "<|eom_id|>"),
    ],
}
TEMPLATES = {
    "kimi": """\
{% if tools %}
<|im_system|>tool_declare<|im_middle|>
  {{- tools_ts_str or tools | tojson(separators=(",", ":")) }}<|im_end|>
{%- endif %}
{% for turn in messages %}
<|im_{{ turn.role if turn.role in ("user", "assistant") else "system" }}|>
  {{- turn.role }}<|im_middle|>
  {%- if turn.role == "assistant" %}
    {% set later = messages[loop.index0 :] | selectattr("role", "eq", "assistant") %}
    {% set answered = later | rejectattr("tool_calls") | list %}
<think>{{ turn.reasoning if preserve_thinking or (thinking and not answered) }}</think>
  {%- elif turn.role == "tool" %}
## Return of {{ turn.tool_call_id }}
  {% endif %}
  {{- turn.content }}
  {%- for call in turn.tool_calls %}
    {% set arguments = call.function.arguments %}
    {{- "<|tool_calls_section_begin|>" if loop.first }}<|tool_call_begin|>{{ call.id -}}
    <|tool_call_argument_begin|>{{ arguments if arguments is string else arguments | tojson -}}
    <|tool_call_end|>{{ "<|tool_calls_section_end|>" if loop.last }}
  {%- endfor %}<|im_end|>
{%- endfor %}
{% if add_generation_prompt %}
<|im_assistant|>assistant<|im_middle|><think>{{ "</think>" if not thinking }}
{%- endif %}""",
    "qwen3": """\
{% if tools %}
<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for turn in messages %}
  {% if turn.role == "tool" %}
<|im_start|>user
<tool_response>{{ turn.content }}</tool_response><|im_end|>
  {% elif turn.role in ("system", "user", "assistant") %}
    {% set old_thought = turn.role == "assistant" and "</think>" in turn.content %}
<|im_start|>{{ turn.role }}
{{ turn.content.split("</think>")[-1].lstrip("\\n") if old_thought else turn.content }}
    {%- for call in turn.tool_calls %}
      {{- "\\n" if turn.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
    {%- endfor %}<|im_end|>
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<think>\\n\\n</think>\\n\\n" if not enable_thinking }}
{%- endif %}""",
    "llama": """\
{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ "\\n\\n" }}{% endmacro %}
{{ bos_token }}
{%- if tools is not none %}{{ header("system") }}Tools: {{ tools | tojson }}<|eot_id|>{% endif %}
{% for turn in messages %}
  {{- header("ipython" if turn.role == "tool" else turn.role) }}
  {%- if "tool_calls" in turn %}
    {% if turn.tool_calls | length != 1 %}{{ raise_exception("one call a turn") }}{% endif %}
    {% set function = turn.tool_calls[0].function %}
{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
  {%- else %}{{ turn.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
{{ header("assistant") if add_generation_prompt }}""",
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def write_tokenizer(folder, family, template=None, words=()):
    """One token for each byte, each of `words` and each control. Returns the library's own."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    library = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(CONTROLS[family])
    library.add_tokens([AddedToken(word, normalized=False) for word in words])
    library.save(str(folder / "tokenizer.json"))
    config = {"eos_token": CONTROLS[family][0], "chat_template": template or TEMPLATES[family]}
    if family == "llama":
        config["bos_token"] = "<|begin_of_text|>"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return library
