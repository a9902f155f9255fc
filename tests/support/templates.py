"""Chat templates in the manner of published ones, and model folders that have them."""

import json

import tokenizers
from tokenizers import AddedToken, processors

from tests.support.data import write_records
from tests.support.folders import our_run
from xtrain import hub
from xtrain.data import Tokenizer, chat_prompt
from xtrain.data.chat import encode_conversation
from xtrain.data.messages import conversation_in
from xtrain.pretrained import read_model

# As Qwen3's: a reply keeps its thought only if no question follows, and the last gets an empty one.
THINKING = """
{% set seen = namespace(question=-1) %}
{% for m in messages %}
    {% if m.role == "user" %}{% set seen.question = loop.index0 %}{% endif %}
{% endfor %}
{% for m in messages %}
    {% set thought, said = m.reasoning_content or "", m.content %}
    {% if m.role == "assistant" and "</think>" in said %}
        {% set thought = said.split("</think>")[0].split("<think>")[-1].strip("\\n") %}
        {% set said = said.split("</think>")[-1].lstrip("\\n") %}
    {% endif %}
    {{- "<|open|>" + m.role + "\\n" -}}
    {% if m.role == "assistant" and loop.index0 > seen.question and (thought or loop.last) %}
        {{- "<think>\\n" + thought + "\\n</think>\\n\\n" -}}
    {% endif %}
    {{- said -}}
    {% for call in m.tool_calls or [] %}{{ "<call>" ~ call | tojson }}{% endfor %}
    {{- "<|close|>\\n" -}}
{% endfor %}
{% if add_generation_prompt %}{{ "<|open|>assistant\\n" }}{% endif %}
""".lstrip()

# As Llama 3's: its own beginning-of-text token, a dated system turn, headers and trimmed contents.
HEADED = """
{% macro turn(role) %}{{ "<|open|>" + role + "<|body|>\\n\\n" }}{% endmacro %}
{% set rules = messages[0].content if messages[0].role == "system" else "" %}
{{- bos_token + turn("system") + "Year: " + strftime_now("%Y") + "\\n\\n" -}}
{{- rules | trim + "<|close|>" -}}
{% for m in messages %}
    {% if loop.first and m.role == "system" %}{% continue %}{% endif %}
    {{- turn(m.role) + m.content | trim + "<|close|>" -}}
{% endfor %}
{% if add_generation_prompt %}{{ turn("assistant") }}{% endif %}
""".lstrip()


# The next three write tools, calls and results. As Qwen3's: calls stand between tags, results are
# the user's, and a thought is dropped once a question follows.
QWEN_LIKE = """
{%- set rules = messages[0].content if messages[0].role == "system" else "" %}
{%- if tools or rules %}
    {{- "<|open|>system\\n" + rules }}
    {%- for tool in tools or [] %}{{ "\\n" + tool.function | tojson }}{% endfor %}
    {{- "<|close|>\\n" }}
{%- endif %}
{%- set seen = namespace(question=0) %}
{%- for m in messages %}
    {%- if m.role == "user" %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == "user" %}
        {{- "<|open|>user\\n" + m.content + "<|close|>\\n" }}
    {%- elif m.role == "tool" %}
        {{- "<|open|>user" if loop.previtem.role != "tool" }}
        {{- "\\n<result>" + m.content + "</result>" }}
        {{- "<|close|>\\n" if loop.last or loop.nextitem.role != "tool" }}
    {%- elif m.role == "assistant" %}
        {{- "<|open|>assistant\\n" }}
        {%- if loop.index0 > seen.question and (m.reasoning_content or loop.last) %}
            {{- "<think>\\n" + (m.reasoning_content or "") + "\\n</think>\\n\\n" }}
        {%- endif %}
        {{- m.content }}
        {%- for call in m.tool_calls or [] %}
            {{- "\\n" if m.content or not loop.first }}
            {{- "<call>\\n" + call.function | tojson + "\\n</call>" }}
        {%- endfor %}
        {{- "<|close|>\\n" }}
    {%- endif %}
{%- endfor %}
{{- "<|open|>assistant\\n" if add_generation_prompt }}"""

# As Llama 3.2's: the tools open the first question, and a call is a whole turn of bare JSON.
LLAMA_LIKE = """
{%- set rules = messages[0].content if messages[0].role == "system" else "" %}
{{- bos_token + "<|open|>system<|body|>\\n" + rules | trim + "<|close|>" }}
{%- for m in messages if m.role != "system" %}
    {{- "<|open|>" + m.role + "<|body|>\\n" }}
    {%- if loop.first and tools %}{{ tools | map(attribute="function") | list | tojson }}{% endif %}
    {%- if "tool_calls" in m %}
        {{- raise_exception("One call at a time") if m.tool_calls | length != 1 }}
        {%- set f = m.tool_calls[0].function %}
        {{- {"name": f.name, "parameters": f.arguments} | tojson }}
    {%- else %}
        {{- m.content | tojson if m.role == "tool" else m.content | trim }}
    {%- endif %}
    {{- "<|close|>" }}
{%- endfor %}
{{- "<|open|>assistant<|body|>\\n" if add_generation_prompt }}"""

# As Mistral's: the tools move to the last question, the system prompt is written only while that
# is the last message, and a special token opens a list of calls, which need ids.
MISTRAL_LIKE = """
{%- set last_question = messages | selectattr("role", "eq", "user") | list | last %}
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == "user" %}
        {%- if tools and m is sameas last_question %}
            {{- "[TOOLS]" + tools | map(attribute="function") | list | tojson }}
        {%- endif %}
        {{- "<|open|>" }}
        {{- messages[0].content + "\\n\\n" if loop.last and messages[0].role == "system" }}
        {{- m.content + "<|close|>" }}
    {%- elif m.tool_calls %}
        {{- "<|body|>[" }}
        {%- for call in m.tool_calls %}
            {{- raise_exception("An id has nine characters") if call.id | length != 9 }}
            {{- dict(call.function, id=call.id) | tojson + ("]" if loop.last else ", ") }}
        {%- endfor %}
        {{- eos_token }}
    {%- elif m.role == "tool" %}
        {{- "[RESULT " + m.tool_call_id + "]" + m.content + "[/RESULT]" }}
    {%- elif m.role == "assistant" %}
        {{- " " + m.content + eos_token }}
    {%- endif %}
{%- endfor %}"""
WITH_TOOLS = {"qwen": QWEN_LIKE, "llama": LLAMA_LIKE, "mistral": MISTRAL_LIKE}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums"}}]


def errand(thinks=False):
    """A call, its result, the answer, and one more exchange."""
    function = {"name": "add", "arguments": {"a": 2, "b": 3}}
    call = {"type": "function", "function": function, "id": "abc123xyz"}
    messages = talk("2+3?", "", "5", "Five.", "Thanks", "Any time.", system="Be brief.")
    messages[2]["tool_calls"] = [call]
    messages[3] |= {"role": "tool", "name": "add", "tool_call_id": call["id"]}
    if thinks:
        for place, thought in (2, "A sum."), (4, "Say it."), (6, "Be kind."):
            messages[place]["reasoning_content"] = thought
    return messages


def talk(*contents, system=None):
    """The user and the assistant in turn."""
    messages = [dict(role=("user", "assistant")[i % 2], content=x) for i, x in enumerate(contents)]
    return [dict(role="system", content=system)] * (system is not None) + messages


def write_talks(path, conversations):
    return write_records(path, ({"messages": x} for x in conversations))


def folder_with(template, place, sizes=None, **files):
    """Its config names <|endoftext|> alone as the end, and its tokenizer puts <|begin|> first."""
    small = Tokenizer.train_bpe(["user assistant Hello there\n\n\nGood day, the cat"] * 9, 290)
    backend = tokenizers.Tokenizer.from_str(small.to_json())
    backend.add_special_tokens(["<|begin|>", "<|open|>", "<|body|>", "<|close|>"])
    backend.add_tokens([AddedToken(x, normalized=False) for x in ("<think>", "</think>")])
    begin = [("<|begin|>", backend.token_to_id("<|begin|>"))]
    backend.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=begin)
    place.mkdir(exist_ok=True)
    sizes = {"context": 128} | (sizes or {})
    found = read_model(our_run(place / "random", Tokenizer(backend), family="llama", **sizes))
    hub.write_folder(folder := place / "model", found.config, found.weights, found.tokenizer)
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template}))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


TALKS = [
    talk("Hello there", "Good day"),
    talk(" user\n", "\n\nassistant ", "Good day", "Good day", system="the cat"),
    talk("潮 🧵 12", "naïve 🧵", "", "", "unanswered"),
    talk("a", "<think>\nhm\n</think>\n\nb", "c", "<think>\nso\n</think>\n\nd"),
    talk("unsaid", "I begin", "then you", "and I")[1:],
]


def examples_of(tokenizer, messages, context=4096, **fields):
    return encode_conversation(tokenizer, conversation_in({"messages": messages} | fields), context)


def assert_same_ids(ours, theirs, conversations, tools=None):
    """Each reply comes after the prompt that transformers gives, and so does a chat's next one."""
    for messages in conversations:
        examples = examples_of(ours, messages, tools=tools)
        found = [(ids[:first], ids[:stop]) for ids, spans in examples for first, stop in spans]
        places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for place, (prompt, whole) in zip(places, found, strict=True):
            if place > 0:
                expected = theirs.apply_chat_template(
                    messages[:place], tools=tools, add_generation_prompt=True
                )
                assert prompt.tolist() == expected["input_ids"]
                assert chat_prompt(ours, messages[:place], tools).tolist() == expected["input_ids"]
            text = theirs.apply_chat_template(messages[: place + 1], tools=tools, tokenize=False)
            assert text.rstrip().endswith(ours.decode(whole[len(prompt) :]))
            if text.startswith(ours.decode(whole)):
                expected = theirs(text, add_special_tokens=False)["input_ids"]
                if expected[: len(prompt)] == prompt.tolist():  # or a token spans the prompt's end
                    assert whole.tolist() == expected[: len(whole)]
