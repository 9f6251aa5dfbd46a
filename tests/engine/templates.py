"""Short chat templates with the traits of published ones that think and call tools."""

_PARTS = (
    "{% for p in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}"
)
# As Qwen3.8's: it opens the thought, and takes only some efforts.
QWEN = (
    "{% if enable_thinking is not false and reasoning_effort is defined %}"
    "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No') }}"
    "{% endif %}Effort {{ reasoning_effort }}.{% endif %}{{ greeting }}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" + _PARTS + ""
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{{ c.function.arguments | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)
# As Gemma 4's: thinking is off unless asked for, and the model opens the thought.
GEMMA = (
    "{% if enable_thinking %}<|think|>{% endif %}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}<tool_call|>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>model"
)
# As Llama 4's: with tools, it takes the first message for a string.
LLAMA = (
    '{% if tools %}<|header_start|>user {{ tools | tojson }} Give "parameters". '
    "{{ messages[0].content | trim }}{% endif %}"
    "{% for m in (messages[1:] if tools else messages) %}"
    "<|header_start|>{{ m.role }} " + _PARTS + "{% endfor %}"
)
# As that of Qwen2.5-VL's tokenizer: it has tools, and takes only strings.
STRINGS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ '<|im_start|>' + m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
)
# As Qwen3.5's: it shows no id, and loops over a call's arguments.
NO_IDS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>" + _PARTS + ""
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}"
    "</tool_call>{% endfor %}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
# As Gemma 4's: calls, their results and what follows are one turn, which any text closes. It shows
# no media in a result, no result without a call, and only some keywords of a schema.
ONE_TURN = (
    "{% macro fields(all) %}{% for key, value in all | items %}{{ key }}:{{ value.type }}"
    "{{ '?' if value.nullable }}{{ value.enum or '' }}{{ value.description or '' }}"
    "{% if value.properties %}({{ fields(value.properties) }}){% endif %};"
    "{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ fields(t.function.parameters.properties) }}{% endfor %}"
    "{% set ns = namespace(role='', calls=false) %}{% for m in messages %}"
    "{% if m.role != 'tool' %}"
    "{% if m.role != 'assistant' or ns.role != m.role %}<{{ m.role }}>{% endif %}"
    "{% set ns.role = m.role %}{% set ns.calls = m.tool_calls %}{% set ns.text = m.content %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }};{% endfor %}"
    "{% if not m.tool_calls %}" + _PARTS + "<end>{% endif %}"
    "{% elif ns.calls %}<result>{{ m.content if m.content is string else m.content[0].text }};"
    "{% if ns.text and (loop.last or loop.nextitem.role != 'tool') %}{{ ns.text }}<end>{% endif %}"
    "{% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt and not ns.calls }}"
)
# As Mistral's: ids have nine characters, users alternate with answers, an answer may not be empty,
# text beside calls is dropped, a thought is a part, and nothing opens the model's turn.
MISTRAL = (
    "{{ tools | tojson if tools }}{% set ns = namespace(user=true) %}{% for m in messages %}"
    "{% if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != ns.user %}{{ raise_exception('Alternate') }}{% endif %}"
    "{% set ns.user = not ns.user %}{% endif %}"
    "{% if m.role == 'user' %}[INST]" + _PARTS + "[/INST]"
    "{% elif m.role == 'tool' %}{{ raise_exception('Id') if m.tool_call_id | length != 9 }}"
    "[RESULT]{{ m.tool_call_id }}:{{ m.content }};"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}"
    "{{ raise_exception('Id') if c.id | length != 9 }}"
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{% endfor %}</s>"
    "{% elif m.content is string %}{{ m.content or raise_exception('Empty') }}</s>"
    "{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)
