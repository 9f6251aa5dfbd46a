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
