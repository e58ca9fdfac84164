"""Every spelling of a record means the same, and what nothing uses is reported."""

import json
from datetime import datetime

import pytest

from megatron_lite.errors import DataError
from megatron_lite.training import Engine

# Fails on null content, and escapes arguments that are a string.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ '' + m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    "<|stop|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOOL = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
OBAN, CAFE = ({"name": "tide", "arguments": {"port": port}} for port in ("Oban", "Café"))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def as_string(call):
    return {"arguments": json.dumps(call["arguments"]), "name": call["name"]}


ASK, RESULT, ANSWER = say("user", "Tide?"), say("tool", '{"m": 3}'), say("assistant", "High.")
SPELLINGS = {
    "OpenAI": {
        "tools": TOOLS,
        "messages": [
            ASK,
            say(
                "assistant",
                None,
                reasoning="Look.",
                refusal=None,
                annotations=[],
                tool_calls=[
                    {"id": f"call_{n}", "index": n, "function": as_string(c)} for n, c in enumerate((OBAN, CAFE))
                ],
            ),
            {**RESULT, "tool_call_id": "call_0"},
            {**ANSWER, "tool_calls": [], "function_call": None, "reasoning_content": ""},
        ],
    },
    "OpenAI's functions, in strings": {
        "functions": [json.dumps({**TOOL, "parameters": json.dumps(TOOL["parameters"])})],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "thinking": "Look.",
                "tool_calls": json.dumps([OBAN]),
                "function_call": as_string(CAFE),
            },
            {**RESULT, "role": "function", "name": "tide"},
            {**ANSWER, "tool_calls": "[]", "function_call": {"name": None, "arguments": ""}},
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([TOOL]),
        "system": "",
        "documents": False,
        "conversations": shared(
            ("human", "Tide?"),
            ("function_call", f"<think>\nLook.\n</think>\n\n{json.dumps([OBAN, CAFE])}"),
            ("observation", RESULT["content"]),
            ("gpt", "High."),
        ),
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            ASK,
            say("assistant", "<think>Look.</think>"),
            say("tool_call", json.dumps(as_string(OBAN))),
            say("tool-call", CAFE),
            say("tool_response", {"m": 3}),
            ANSWER,
        ],
    },
    "parts": {
        "chat_template_kwargs": {"tools": [{"name": "tide", "input_schema": TOOL["parameters"]}]},
        "messages": [
            say("User", [{"type": "text", "text": "Tide?"}]),
            say(
                "assistant",
                [{"type": "thinking", "thinking": "Look."}]
                + [{"type": "tool_use", "id": "a", "name": "tide", "input": c["arguments"]} for c in (OBAN, CAFE)],
            ),
            say("user", [{"type": "tool_result", "tool_use_id": "a", "content": RESULT["content"]}]),
            ANSWER,
        ],
    },
}


@pytest.mark.parametrize("record", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_tools_calls_and_reasoning_gives_one_sample(sft, record):
    run = sft([record], TEMPLATE)
    assert run.marked() == [
        f"{json.dumps(TOOLS)}<|user|>Tide?<|stop|><|assistant|>"
        '[[(Look.)CALL tide {"port": "Oban"};CALL tide {"port": "Café"};<|stop|>]]'
        '<|tool|>{"m": 3}<|stop|><|assistant|>[[High.<|stop|>]]'
    ]
    assert run.warnings == []


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "S", "query": "2", "response": "b", "history": [["1", "a"]]},
        {"system": "S", "conversation": [{"human": "1", "assistant": "a"}, {"human": "2", "assistant": "b"}]},
    ],
)
def test_the_layouts_of_ms_swift_are_read(sft, record):
    assert sft([record], TEMPLATE).marked() == [
        "<|system|>S<|stop|><|user|>1<|stop|><|assistant|>[[a<|stop|>]]<|user|>2<|stop|><|assistant|>[[b<|stop|>]]"
    ]


@pytest.mark.parametrize("arguments", [None, "", " ", "{}", "null", {}, '"{}"'])
def test_a_call_may_have_no_arguments(sft, arguments):
    record = {"messages": [ASK, say("assistant", None, function_call={"name": "now", "arguments": arguments})]}
    assert sft([record], TEMPLATE).conversations()[0][1] == ["CALL now {};<|stop|>"]


@pytest.mark.parametrize(
    ("keys", "weight"),
    [
        ({"weight": 0.5}, 0.5),
        ({"loss_scale": 2, "loss": True}, 2),
        ({"weight": "0.25"}, 0.25),
        ({"weight": None, "train": True}, 1),
        *(({key: False}, 0) for key in ("loss", "train", "training", "weight")),
        *(({key: 0}, 0) for key in ("loss_weight", "step_loss_mask", "loss_mask", "loss_scale")),
        ({"train": "False", "weight": 3}, 0),
        ({"masked": True}, 0),
    ],
)
def test_a_replys_weight_is_the_loss_mask_of_its_tokens(sft, keys, weight):
    run = sft([{"messages": [ASK, say("assistant", "xx", **keys), ASK, say("assistant", "y")]}])
    sample = run.train[0]
    assert sample["loss_mask"][sample["labels"] == ord("x")].tolist() == [weight] * 2
    assert sample["loss_mask"].sum() == 3 * weight + 2
    assert run.warnings == []


def test_a_weight_of_2_trains_as_two_copies_do(sft):
    def record(text, weight=1):
        return {"messages": [ASK, say("assistant", text, weight=weight)]}

    weighted = sft([record("High.", 2), record("Low")], seq_length=128)
    repeated = sft([record("High."), record("High."), record("Low")], seq_length=128)
    assert weighted.train.checksum != sft([record("High."), record("Low")]).train.checksum
    flags = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --position-embedding-type rope --lr 0"
    engine = Engine(f"{flags} --hidden-dropout 0 --attention-dropout 0 --vocab-size 259 --seq-length 128".split())
    gradients = []
    for run in (weighted, repeated):
        engine.compute_gradients([run.train[0]])
        gradients.append(engine.gradients()["embedding.word_embeddings.weight"].numpy().copy())
    engine.close()
    assert abs(gradients[0]).max() > 0.01
    assert gradients[0] == pytest.approx(gradients[1], abs=1e-6)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (say("assistant", ".", weight=-1), "'weight' of message 2 is -1"),
        (say("assistant", ".", loss_scale=float("nan")), "'loss_scale' of message 2 is nan"),
        (say("assistant", ".", train="maybe"), "'train' of message 2 is 'maybe'"),
        (say("assistant", "", tool_calls=[{"function": {"arguments": {"a": 1}}}]), "a call without a 'name'"),
        (say("assistant", "", function_call={"name": "f", "arguments": '{"a":'}), "of 'f' are a string that does not"),
        (say("tool_call", "[" * 200 + "]" * 200), "nested more than 100 levels"),
    ],
)
def test_a_bad_weight_or_call_is_refused(sft, message, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        sft([{"messages": [ASK, message]}], TEMPLATE)


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        ({"messages": [ASK, ANSWER], "images": ["a.png"], "id": 0, "audios": []}, "record key(s) 'id', 'images' ("),
        ({"messages": [ASK, {**ANSWER, "wieght": 0}]}, "message key(s) 'wieght'"),
        ({"messages": [{**ASK, "name": "Ann"}, ANSWER]}, "message key(s) 'name'"),
        ({"messages": [ASK, {**ANSWER, "function": {"name": "tide"}}]}, "message key(s) 'function'"),
        ({"messages": [ASK, say("assistant", [{"type": "text", "text": ".", "train": False}])]}, "'content.train'"),
        ({"messages": [{**ASK, "loss": True}, ANSWER]}, "a loss on messages of role 'user'"),
        ({"messages": [say("system", "A"), ASK, ANSWER], "system": "B"}, "'system' is left out"),
        ({"messages": [ASK, ANSWER], "chat_template_kwargs": {"effort": 1}}, "does not read 'effort'"),
        ({"messages": [ASK, ANSWER], "documents": [{"text": "Tide?"}]}, "leaves out documents"),
    ],
)
def test_what_nothing_uses_is_counted(sft, record, notice):
    [warning] = sft([{"messages": [ASK, ANSWER]}, record, record], TEMPLATE).warnings
    assert "in 2 of 3 conversations" in warning and "line 2" in warning and notice in warning


def test_a_notice_is_short_however_many_keys_there_are(sft):
    [warning] = sft([{"messages": [ASK, ANSWER], f"{n}{'k' * 999}": 1} for n in range(50)]).warnings
    assert "and others" in warning and len(warning) < 900


def test_parquet_gives_the_samples_of_json_lines_and_says_what_it_lost(sft):
    calls = [OBAN, {"name": "ferry", "arguments": {"seats": 2}}, {"name": "ferry", "arguments": {"seats": 2.5}}]
    records = [
        {
            "tools": [{"name": call["name"], "parameters": {key: {"type": "any"} for key in call["arguments"]}}],
            "messages": [ASK, say("assistant", "", tool_calls=[{"type": "function", "function": call}])],
        }
        for call in calls
    ]
    run = sft(records, TEMPLATE, parquet=True)
    assert run.marked() == sft(records, TEMPLATE).marked()
    assert "in 3 of 3 conversations, Parquet's" in run.warnings[0] and len(run.warnings) == 1


def test_parquet_gives_a_date_as_text_and_is_silent_about_plain_messages(sft):
    call = {"name": "tide", "arguments": {"day": datetime(2024, 5, 1)}}
    run = sft([{"messages": [ASK, say("assistant", "", function_call=call)]}], TEMPLATE, parquet=True)
    assert run.conversations()[0][1] == ['CALL tide {"day": "2024-05-01"};<|stop|>']
    assert sft([{"messages": [ASK, {**ANSWER, "weight": 1.0}]}], parquet=True).warnings == []
