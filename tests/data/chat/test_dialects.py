"""Small templates with the quirks of published ones."""

import json

import pytest

from megatron_lite.config.data import DataConfig
from megatron_lite.data.chat.sandbox import SandboxedTemplate
from megatron_lite.errors import ConfigError

PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
CALL_OR_STOP = "{{ '<|call|>' if m.tool_calls else '<|stop|>' }}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def each(body, after=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names, content=None, **more):
    return say("assistant", content, tool_calls=[{"name": name, "arguments": {"a": 1}} for name in names], **more)


AGENT = [say("user", "Q"), calling("f"), say("tool", "R"), say("assistant", "A")]
QUIRKS = {
    "a space before text but not before a call": (
        each(
            "{% if m.role != 'assistant' %}<|ask|>{{ m.content }}<|asked|>{% elif m.tool_calls %}<|calls|>"
            + CALLS
            + "<|stop|>{% else %} {{ m.content }}<|stop|>{% endif %}",
            "",
        ),
        '<|ask|>Q<|asked|>[[<|calls|>f{"a": 1}<|stop|>]]<|ask|>R<|asked|> [[A<|stop|>]]',
    ),
    "arguments as a string, and calls only without content": (
        each(
            "<|{{ m.role }}|>{% if m.content is none %}{% for c in m.tool_calls %}"
            "{{ c.type + ' ' + c.function.name + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}"
            "{% endif %}<|stop|>"
        ),
        '<|user|>Q<|stop|><|assistant|>[[function f{"a": 1}<|stop|>]]<|tool|>R<|stop|><|assistant|>[[A<|stop|>]]',
    ),
    "a terminator only where there is content": (
        each("<|{{ m.role }}|>{{ m.content }}" + CALLS + "{{ '<|stop|>' if m.content is string }}"),
        '<|user|>Q<|stop|><|assistant|>[[f{"a": 1}<|stop|>]]<|tool|>R<|stop|><|assistant|>[[A<|stop|>]]',
    ),
    "arguments printed bare": (
        each("<|{{ m.role }}|>{{ m.content }}" + CALLS.replace(" | tojson", "") + "<|stop|>"),
        '<|user|>Q<|stop|><|assistant|>[[f{"a": 1}<|stop|>]]<|tool|>R<|stop|><|assistant|>[[A<|stop|>]]',
    ),
    "channels, and results that repeat the call's name": (
        each(
            "{% if m.tool_calls %}<|assistant|> to=" + CALLS + "<|call|>{% elif m.role == 'tool' %}"
            "<|from|>{{ loop.previtem.tool_calls[0].function.name }}:{{ m.content | tojson }}<|end|>"
            "{% elif m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% else %}<|assistant|><|channel|>final"
            "<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}"
        ),
        '<|user|>Q<|end|><|assistant|>[[ to=f{"a": 1}<|call|>]]<|from|>f:"R"<|end|><|assistant|>'
        "[[<|channel|>final<|message|>A<|return|>]]",
    ),
    "nothing ends a reply": (
        each("{{ '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}{{ m.content }}" + CALLS),
        '<|user|>Q<|assistant|>[[f{"a": 1}<|observation|>]]R<|assistant|>[[A<|user|>]]',
    ),
    "results under another role": (
        each("{% if m.role in ('user', 'assistant', 'ipython') %}<|{{ m.role }}|>{{ m.content }}" + CALLS).replace(
            "{% endfor %}{% endfor %}", "{% endfor %}<|stop|>{% endif %}{% endfor %}"
        ),
        '<|user|>Q<|stop|><|assistant|>[[f{"a": 1}<|stop|>]]<|ipython|>R<|stop|><|assistant|>[[A<|stop|>]]',
    ),
}
PLAIN = each("<|{{ m.role }}|>{{ m.content }}<|stop|>")
# Prints reasoning in the last reply only, which gets an empty block if it has none.
THINKING = each(
    "<|{{ m.role }}|>{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|stop|>",
    "{% if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}",
)
CUTS_REASONING = each("<|{{ m.role }}|>{{ m.content.rpartition('</think>')[2] }}<|stop|>")
REASONED = [
    say("user", "1"),
    say("assistant", "a", reasoning="x"),
    say("user", "2"),
    say("assistant", "<think>y</think>b"),
]


@pytest.mark.parametrize(("template", "expected"), QUIRKS.values(), ids=QUIRKS)
def test_calls_and_replies_are_targets_and_results_are_not(sft, template, expected):
    run = sft([{"messages": AGENT}], template)
    assert run.marked() == [expected]
    assert not any("leaves out" in warning for warning in run.warnings)


def test_a_model_whose_replies_have_no_terminator_stops_at_the_next_turn(sft):
    run = sft([{"messages": AGENT[:2]}], QUIRKS["nothing ends a reply"][0])
    assert run.marked() == ['<|user|>Q<|assistant|>[[f{"a": 1}<|observation|>]]']
    assert run.tokenizer.decode(run.tokenizer.stop_tokens) == "<|endoftext|><|user|><|observation|>"
    assert "learns to stop with" in run.warnings[0]
    assert "will not stop" in sft([{"prompt": "Q", "completion": "A"}], each("{{ m.content }}\n", "")).warnings[0]


@pytest.mark.parametrize("result", ["R", ""])
def test_results_inside_a_reply_take_no_loss(sft, result):
    template = each(
        "{% if m.role != 'tool' %}<|{{ m.role }}|>" + CALLS + "{% if m.tool_calls %}<|wait|>"
        "{% if not loop.last %}({{ loop.nextitem.content }}){% endif %}{% endif %}{{ m.content }}"
        "{{ '<|stop|>' if m.content }}{% endif %}"
    )
    run = sft([{"messages": [AGENT[0], calling("f", content="T"), say("tool", result)]}], template)
    assert run.marked() == [f'<|user|>Q<|stop|><|assistant|>[[f{{"a": 1}}<|wait|>]]({result})[[T<|stop|>]]']


@pytest.mark.parametrize("ids", [(None, None), ("call_0123456789a", "call_0123456789b")])
def test_calls_get_the_ids_that_the_template_demands(sft, ids):
    template = each(
        "<|{{ m.role }}|>{{ m.content }}{% for id in (m.tool_calls or []) | map(attribute='id') | list + "
        "([m.tool_call_id] if m.role == 'tool' else []) %}{{ raise_exception('9!') if id | length != 9 }}#{{ id }}#"
        "{% endfor %}" + CALLS + "<|stop|>"
    )
    calls = [{"id": id, "name": name} for id, name in zip(ids, "fg", strict=True)]
    results = [say("tool", "R", tool_call_id=ids[1], name="g"), say("tool", "R", tool_call_id=ids[0])]
    [text] = sft([{"messages": [AGENT[0], say("assistant", "", tool_calls=calls), *results]}], template).marked()
    first, second, *answered = text.split("#")[1::2]
    assert first != second and answered == [second, first]


def test_a_template_that_takes_a_string_gets_the_records_own_unless_it_has_escapes(sft):
    calls = [{"name": "f", "arguments": '{"a":1}'}, {"name": "g", "arguments": json.dumps({"a": "é"})}]
    run = sft([{"messages": [AGENT[0], say("assistant", "", tool_calls=calls)]}], QUIRKS["arguments printed bare"][0])
    assert run.conversations()[0][1] == ['f{"a":1}g{"a": "é"}<|stop|>']


def test_a_developer_is_the_system_where_the_template_knows_none(sft):
    template = each("{% if m.role != 'developer' %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endif %}")
    run = sft([{"messages": [say("developer", "D"), AGENT[0], AGENT[3]]}], template)
    assert run.marked()[0].startswith("<|system|>D") and run.warnings == []


def test_a_template_that_looks_into_a_message_is_followed(sft):
    template = each("<|{{ m.role }}|>{{ m.content }}{{ '!' if m.content.endswith('?') }}" + CALLS + "<|stop|>")
    run = sft([{"messages": [*AGENT, say("user", "Q?"), say("assistant", "A?")]}], template)
    assert run.conversations()[0][1] == ['f{"a": 1}<|stop|>', "A<|stop|>", "A?!<|stop|>"] and run.warnings == []


@pytest.mark.parametrize(
    ("template", "record", "notice"),
    [
        (PLAIN, {"messages": [say("user", "Call f"), *AGENT[1:]]}, "leaves out tool calls"),
        (
            PLAIN.replace("<|stop|>", CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]") + "<|stop|>"),
            {"messages": [AGENT[0], calling("f", "f")]},
            "leaves out tool calls",
        ),
        (
            PLAIN.replace("<|stop|>", "{{ m.tool_calls[0].function.name if m.tool_calls }}<|stop|>"),
            {"messages": AGENT},
            "leaves out the arguments",
        ),
        (PLAIN, {"prompt": "Use tide", "completion": "A", "tools": [{"name": "tide"}]}, "definitions of tools"),
        (PLAIN.replace("in messages", "in messages if m.role != 'system'"), {"system": "Q"}, "the system message"),
        (PLAIN.replace("m.content", "m.content.split('|')[0]"), {"prompt": "Q|more"}, "messages of role 'user'"),
        (CUTS_REASONING, {"messages": REASONED[2:]}, "--sft-reasoning-per-reply"),
        ("chatml", {"messages": REASONED[:2]}, "--sft-reasoning-per-reply"),
        (THINKING, {"messages": REASONED}, "--sft-reasoning-per-reply"),
        (THINKING, {"prompt": REASONED[:3], "completion": "b"}, "replies that take no loss"),
    ],
)
def test_what_the_template_leaves_out_is_counted(sft, template, record, notice):
    whole = {"prompt": "Q", "completion": "A"}
    [warning] = sft([whole, record if "messages" in record else {**whole, **record}], template).warnings
    assert "in 1 of 2 conversations" in warning and "line 2" in warning and notice in warning


def test_each_reply_can_be_trained_once_with_its_own_reasoning(sft):
    run = sft([{"messages": REASONED}], THINKING, sft_reasoning_per_reply=True)
    assert sorted(run.marked()) == [
        "<|user|>1<|stop|><|assistant|>[[<think>x</think>a<|stop|>]]",
        "<|user|>1<|stop|><|assistant|>a<|stop|><|user|>2<|stop|><|assistant|>[[<think>y</think>b<|stop|>]]",
    ]
    assert run.warnings == ["--sft-data-path: --sft-reasoning-per-reply makes 2 conversations of 1."]


def test_a_template_with_no_place_for_reasoning_is_given_a_think_block(sft):
    assert sorted(sft([{"messages": REASONED}], CUTS_REASONING, sft_reasoning_per_reply=True).marked()) == [
        "<|user|>1<|stop|><|assistant|>[[<think>\nx\n</think>\n\na<|stop|>]]",
        "<|user|>1<|stop|><|assistant|>a<|stop|><|user|>2<|stop|><|assistant|>[[<think>\ny\n</think>\n\nb<|stop|>]]",
    ]


def test_reasoning_that_cannot_be_shown_is_still_reported(sft):
    template = THINKING.replace("{{ m.reasoning_content }}", "")
    [warning] = sft([{"messages": REASONED[:2]}], template, sft_reasoning_per_reply=True).warnings
    assert "even of a last reply" in warning


def test_the_conversations_of_one_record_stay_in_one_split(sft):
    records = [{"system": f"{number:02}", "messages": REASONED} for number in range(20)]
    run = sft(records, THINKING, sft_reasoning_per_reply=True, split="3,1")
    train, valid = ([text[10:12] for text in run.marked(dataset)] for dataset in (run.train, run.valid))
    assert (len(train), len(set(train)), len(valid), len(set(valid))) == (30, 15, 10, 5)


def test_an_empty_reasoning_block_can_be_masked(sft):
    records = [{"prompt": "Q", "completion": "A"}, {"messages": REASONED[:2]}]
    assert sorted(sft(records, THINKING, sft_mask_empty_reasoning=True).marked()) == [
        "<|user|>1<|stop|><|assistant|>[[<think>x</think>a<|stop|>]]",
        "<|user|>Q<|stop|><|assistant|><think></think>[[A<|stop|>]]",
    ]
    with pytest.raises(ConfigError, match="--sft-mask-empty-reasoning is for conversations"):
        DataConfig(mock_data=True, sft_mask_empty_reasoning=True).validate()


def test_a_records_settings_reach_the_template_and_its_generation_prompt(sft):
    record = {"prompt": "Q", "completion": "A"}
    run = sft([record, {**record, "chat_template_kwargs": '{"enable_thinking": false}'}], THINKING)
    assert sorted(replies for _, replies in run.conversations()) == [["<think></think>A<|stop|>"], ["A<|stop|>"]]
    run = sft([{**record, "chat_template_kwargs": {"effort": "low"}}], "{{ effort }}" + PLAIN)
    assert run.marked()[0].startswith("low<|user|>") and run.warnings == []


def test_a_plain_conversation_is_rendered_twice(sft, monkeypatch):
    renderings = []
    render = SandboxedTemplate.render
    monkeypatch.setattr(SandboxedTemplate, "render", lambda *given: renderings.append(1) or render(*given))
    record = {"system": "S", "id": 1, "messages": [AGENT[0], say("assistant", " A\n", weight=2)] * 3}
    sft([record], "llama3")
    for_one = len(renderings)
    sft([record] * 11, "llama3")
    assert len(renderings) == 2 * for_one + 2 * 10


def test_a_template_that_moves_its_tools_and_counts_its_turns_is_followed(sft):
    template = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
        "{% set last = messages | selectattr('role', '==', 'user') | list | last %}"
    ) + each(
        "{% if m.role == 'user' %}{{ tools | tojson if m == last }}[INST] {{ m.content }}[/INST]{% elif m.tool_calls %}"
        "[CALLS] " + CALLS + "<|stop|>{% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]"
        "{% else %} {{ m.content | trim }}<|stop|>{% endif %}",
        "",
    )
    run = sft([{"tools": [{"name": "f"}], "messages": [*AGENT, say("user", "Q2"), *AGENT[1:]]}], template)
    assert run.conversations()[0][1] == ['[CALLS] f{"a": 1}<|stop|>', "A<|stop|>"] * 2 and run.warnings == []


def test_a_token_that_ends_only_calls_is_a_stop_token(sft):
    run = sft([{"messages": AGENT}], each("<|{{ m.role }}|>{{ m.content }}" + CALLS + CALL_OR_STOP))
    assert run.tokenizer.decode(run.tokenizer.stop_tokens) == "<|stop|><|call|><|endoftext|>"
    assert run.tokenizer.decode([run.tokenizer.eod]) == "<|stop|>" and run.warnings == []


def test_calls_that_nothing_ends_are_reported(sft):
    closed = CALLS.replace("{% endfor %}", "<|close|>{% endfor %}")
    template = each("<|{{ m.role }}|>{{ m.content }}" + closed + "{{ '<|stop|>' if not m.tool_calls }}")
    run = sft([{"messages": AGENT}], template)
    assert run.tokenizer.decode(run.tokenizer.stop_tokens) == "<|stop|><|endoftext|>"
    [warning] = run.warnings
    assert "no stop token after tool calls" in warning


def test_special_tokens_may_have_a_bar_on_one_side(sft):
    template = each(
        "<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n", "{{ '<|turn>assistant\n' if add_generation_prompt }}"
    )
    run = sft([{"prompt": "Q", "completion": "A"}], template)
    assert run.added == ("<|turn>", "<turn|>") and run.warnings == []
    assert run.tokenizer.decode([run.tokenizer.eod]) == "<turn|>"


def test_arguments_in_a_string_get_the_templates_own_syntax(sft):
    arguments = (
        "{% if c.function.arguments is string %}{{ c.function.arguments }}"
        "{% else %}{% for key, value in c.function.arguments.items() %}({{ key }}={{ value }}){% endfor %}{% endif %}"
    )
    template = PLAIN.replace("<|stop|>", CALLS.replace("{{ c.function.arguments | tojson }}", arguments) + "<|stop|>")
    reply = say("assistant", None, tool_calls=[{"name": "f", "arguments": '{"a": 1}'}])
    assert sft([{"messages": [AGENT[0], reply]}], template).conversations()[0][1] == ["f(a=1)<|stop|>"]
