"""From a Hugging Face model and a file of conversations to a model that `transformers`, PEFT and llama.cpp take."""

import json

import gguf
import pytest
import tokenizers
import torch
import transformers

from megatron_lite.cli import main
from megatron_lite.config import parse_job
from megatron_lite.convert.huggingface import open_source
from megatron_lite.data.chat.sources import NAMED_TEMPLATES
from megatron_lite.errors import UserError
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine, train
from megatron_lite.training.setup import set_up
from tests import jobs
from tests.convert.huggingface import hf_models as hf
from tests.convert.lora_models import assert_loads_whole
from tests.processes import launch, read_metrics

WORDS = ["otter", "lamp", "river", "violin", "copper", "meadow", "pencil", "harbour", "walnut", "comet", "ladder"]
ROWS = 280
START, END = ROWS, ROWS + 1


def conversations(numbers):
    """One or two turns, in a made-up style that a model can pick up within a few steps."""

    def turn(number):
        word, count = WORDS[number % len(WORDS)], number % 3 + 1
        reply = f"Aye, captain: {' '.join([word] * count)}."
        return [{"role": "user", "content": f"Say {word} {count} times."}, {"role": "assistant", "content": reply}]

    return [turn(number) + turn(number + 7) * (number % 4 == 0) for number in numbers]


def write_chats(path, numbers):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations(numbers)))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base model: it has no template, and none of ChatML's tokens."""
    folder, trained = tmp_path_factory.mktemp("base"), tokenizers.ByteLevelBPETokenizer()
    texts = [message["content"] for messages in conversations(range(20)) for message in messages]
    trained.train_from_iterator(texts, ROWS, show_progress=False, special_tokens=["<|endoftext|>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)
    hf.random_model("llama", vocab_size=ROWS, bos_token_id=0, eos_token_id=0).save_pretrained(folder)
    return folder


@pytest.fixture
def flags(base, tmp_path):
    return f"""--pretrained-checkpoint {base} --sft-data-path {write_chats(tmp_path / "chats.jsonl", range(14))}
        --seq-length 128 --micro-batch-size 1 --global-batch-size 2 --lr 1e-2 --train-epochs 2 --log-interval 1"""


def run(*flags):
    return run_ranks(lambda _: train(parse_job(" ".join(flags).split())), 1)[0]


def export(source, dest, format, *flags):
    assert main(["export", str(source), str(dest), "--format", format, *flags]) == 0
    return dest


def our_logits(checkpoint, ids):
    seen, length = [], ids.shape[1]

    def keep(logits, _):
        seen.append(logits)
        return logits[..., 0]

    job = jobs.job(f"--seq-length {length} --micro-batch-size 1 --global-batch-size 1 --lr 0", dtype="float32")
    run_ranks(lambda _: Engine.from_checkpoint(checkpoint, job, loss=keep).eval_step({"tokens": ids, "labels": ids}), 1)
    return seen[0]


def logit_difference(model, checkpoint, folder):
    """On a conversation that is rendered by the exported folder's own tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(conversations([100])[0], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return float((model(ids).logits - our_logits(checkpoint, ids)).abs().max())


def assert_speaks_chatml(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    assert tokenizer.decode(ids) == "<|im_start|>user\nHi<|im_end|>\n"
    assert (ids[0], ids[-2], tokenizer.eos_token_id) == (START, END, END)
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [END, 0]


def test_a_base_model_learns_a_template_and_its_exports_carry_it(flags, tmp_path, capsys):
    saved, metrics = tmp_path / "saved", tmp_path / "metrics.jsonl"
    engine = run(flags, jobs.NO_DROPOUT, f"--chat-template chatml --save {saved} --metrics-file {metrics}")
    notices = capsys.readouterr().err
    assert f"adds the tokens <|im_start|> <|im_end|>. The embedding grows from {ROWS} to {ROWS + 2} rows." in notices
    assert f"14 conversation(s) in {engine.consumed_samples // 2} sample(s)" in notices
    losses = [record["lm_loss"] for record in read_metrics(metrics)]
    assert losses[-1] < losses[0]

    folder = export(saved, tmp_path / "hf", "hf")
    assert_speaks_chatml(folder)
    loaded = hf.load(folder)
    assert (loaded.config.vocab_size, loaded.config.eos_token_id) == (ROWS + 2, [END, 0])
    assert logit_difference(loaded, saved, folder) < 1e-4

    fields = gguf.GGUFReader(export(saved, tmp_path / "model.gguf", "gguf")).fields
    assert fields["tokenizer.chat_template"].contents() == (folder / "chat_template.jinja").read_text()
    assert fields["tokenizer.ggml.tokens"].contents()[ROWS:] == ["<|im_start|>", "<|im_end|>"]
    assert [fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("eos", "eot")] == [END, 0]


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"], ids=["full", "lora"])
def test_the_same_command_resumes_bit_for_bit(lora, flags, tmp_path, capsys):
    flags += f" --chat-template chatml --lr-decay-style cosine {lora}"
    unbroken = run(flags)
    command = f"{flags} --save {tmp_path / 'saved'} --load {tmp_path / 'saved'} --exit-interval 4"
    assert run(command).iteration == 4 < unbroken.iteration
    capsys.readouterr()
    while (resumed := run(command)).iteration < unbroken.iteration:
        pass
    notices = capsys.readouterr().err
    assert "Resumed" in notices and "adds the tokens" not in notices and "Changed" not in notices
    assert (resumed.iteration, resumed.consumed_samples) == (unbroken.iteration, unbroken.consumed_samples)
    hf.assert_same_bits(resumed.weights(), unbroken.weights())


def notices_of(*flags):
    setup = set_up(parse_job(" ".join(flags).split()), 1)
    setup.open_data()
    return "\n".join(setup.notices)


def test_a_resume_reports_data_that_changed_at_the_same_path(flags, tmp_path):
    template, chats = tmp_path / "template.jinja", tmp_path / "chats.jsonl"
    template.write_text(NAMED_TEMPLATES["chatml"])
    flags += f" --chat-template {template} --save {tmp_path / 'saved'} --load {tmp_path / 'saved'} --exit-interval 1"
    run(flags)
    for path, old, new in [(chats, "Aye", "Nay"), (template, "'<|im_end|>", "'.<|im_end|>")]:
        assert "Changed" not in notices_of(flags)
        text = path.read_text()
        path.write_text(text.replace(old, new, 1))
        assert "Changed since the checkpoint: the training data" in notices_of(flags)
        path.write_text(text)
    with pytest.raises(UserError, match=r"--chat-template llama3 adds the tokens .* start a new run"):
        notices_of(flags, "--chat-template llama3")


def test_an_imported_model_under_load_is_told_of_new_tokens_and_dropout(base, flags, tmp_path):
    assert main(["import", str(base), str(tmp_path / "imported")]) == 0
    notices = notices_of(flags, f"--load {tmp_path / 'imported'} --chat-template chatml")
    assert "The embedding grows" in notices and "Dropout is at its default" in notices


def test_a_tokenizer_that_is_not_the_models_is_pointed_out(base, flags):
    assert "makes other ids" in notices_of(flags, "--chat-template chatml --tokenizer-model bytes --seq-length 256")
    assert "makes other ids" not in notices_of(flags, f"--chat-template chatml --tokenizer-model {base}")


def test_epochs_that_end_within_the_warm_up_are_pointed_out(flags):
    assert "ends within --lr-warmup-iters 100" in notices_of(flags, "--chat-template chatml --lr-warmup-iters 100")
    assert "ends within" not in notices_of(flags, "--chat-template chatml --lr-warmup-iters 1")


def test_lora_points_out_a_frozen_stop_token_that_the_base_model_only_reserved(base, flags, tmp_path):
    folder, tokenizer = tmp_path / "reserved", transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    hf.random_model("llama", vocab_size=ROWS + 2, bos_token_id=0, eos_token_id=0).save_pretrained(folder)
    flags += f" --pretrained-checkpoint {folder} --chat-template chatml"
    assert "Replies now end with <|im_end|>" in notices_of(flags, "--lora-rank 2")
    assert "Replies now" not in notices_of(flags) + notices_of(flags, "--lora-rank 2 --lora-train-embeddings")


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_models_folder_gives_its_template(name, flags, tmp_path):
    source = NAMED_TEMPLATES["llama3"]
    (tmp_path / name).write_text(json.dumps({"chat_template": source}) if name.endswith("json") else source)
    assert "<|eot_id|>" in notices_of(flags, f"--chat-template {tmp_path}")


def test_an_adapter_is_refused_as_a_starting_point_for_what_it_is(flags, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="is a PEFT adapter"):
        notices_of(flags, f"--pretrained-checkpoint {tmp_path}")


def test_a_base_model_without_a_template_is_refused_with_the_flag_that_gives_one(flags, tmp_path):
    with pytest.raises(UserError, match="--chat-template"):
        run(flags, f"--save {tmp_path / 'saved'}")
    assert not (tmp_path / "saved").exists()


def test_lora_trains_new_tokens_and_peft_loads_them(base, flags, tmp_path, capsys):
    saved = tmp_path / "saved"
    table = run(flags, f"--chat-template chatml --lora-rank 2 --save {saved}").weights()
    table = table["embedding.word_embeddings.weight"]
    assert "LoRA trains the embedding and the head too." in capsys.readouterr().err
    assert not torch.allclose(table[START], table[END])

    folder = export(saved, tmp_path / "adapter", "peft")
    assert f"resize_token_embeddings({ROWS + 2})" in capsys.readouterr().err
    assert_speaks_chatml(folder)
    model = hf.load(base)
    model.resize_token_embeddings(ROWS + 2, mean_resizing=False)
    assert logit_difference(assert_loads_whole(model, folder), saved, folder) < 1e-4


def unpacked_loss(model, tokenizer, chats):
    """One conversation at a time. The targets are found here, from the ids: each reply and its <|im_end|>."""
    total, count, header = 0, 0, tokenizer.encode("<|im_start|>assistant\n")
    for messages in chats:
        ids, in_reply, labels = tokenizer.apply_chat_template(messages)["input_ids"], False, []
        for end, token in enumerate(ids, 1):
            labels.append(token if in_reply else -100)
            in_reply = (in_reply and token != END) or ids[:end][-len(header) :] == header
        logits, labels = model(torch.tensor([ids])).logits[0, :-1], torch.tensor(labels[1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count, count


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [({}, 1), ({}, 2), ({"pp": 3}, 3), ({"cp": 2}, 2), ({"pp": 2, "cp": 2}, 8)],
    ids=["one rank", "dp", "pp", "cp", "dp pp cp"],
)
def test_packed_loss_and_gradients_equal_transformers_on_the_conversations_unpacked(sizes, ranks, flags, tmp_path):
    parsed = parse_job(f"{flags} --chat-template chatml {jobs.NO_DROPOUT} {jobs.layout(**sizes)}".split())
    setup = set_up(parsed, ranks)
    dataset = setup.open_data().train
    assert dataset.samples_per_epoch < dataset.num_conversations == 14
    # A batch must divide among the ranks, and a sample that takes no loss changes nothing.
    batch = [dataset[index] for index in range(dataset.samples_per_epoch)]
    batch += [batch[0] | {"loss_mask": 0 * batch[0]["loss_mask"]}] * (len(batch) % 2)

    def rank(_):
        engine = Engine(setup.job, tokenizer=setup.tokenizer)
        engine.load(setup.source, progress=False, optimizer=False)
        engine.save(tmp_path / "start", optimizer=False)
        result = engine.compute_gradients(batch)
        return result.loss, result.tokens, engine.gradients()

    loss, tokens, gradients = run_ranks(rank, ranks)[0]
    folder = export(tmp_path / "start", tmp_path / "hf", "hf")
    model = hf.load(folder).double()
    expected, count = unpacked_loss(model, transformers.AutoTokenizer.from_pretrained(folder), conversations(range(14)))
    expected.backward()
    assert tokens == count and loss == pytest.approx(expected.item(), rel=1e-6)

    # Saved in the weights' place, their gradients can be read by our names.
    for parameter in model.parameters():
        parameter.data = parameter.grad.float()
    model.save_pretrained(tmp_path / "gradients")
    theirs = open_source(tmp_path / "gradients")
    assert gradients.keys() == theirs.shapes.keys()
    for name, gradient in gradients.items():
        assert (gradient - theirs.read(name)).norm() < 1e-5 * gradient.norm(), name


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "--chat-template chatml --lr 1e-4"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "--lora-rank 8 --lr 1e-3"),
    ],
    ids=["full", "lora"],
)
def test_a_published_model_improves_on_two_ranks_and_its_export_gives_our_logits(name, method, tmp_path):
    saved, metrics = tmp_path / "saved", tmp_path / "metrics.jsonl"
    chats, held_out = write_chats(tmp_path / "a.jsonl", range(26)), write_chats(tmp_path / "b.jsonl", range(26, 30))
    flags = f"""--pretrained-checkpoint {name} {method} --sft-data-path {chats} --sft-valid-data-path {held_out}
        --seq-length 128 --micro-batch-size 1 --global-batch-size 2 --train-iters 8 --eval-interval 1 --eval-iters 1
        --use-distributed-optimizer --save {saved} --no-save-optim --metrics-file {metrics} {jobs.NO_DROPOUT}"""
    launch(2, "pretrain.py", flags)
    losses = [record["valid_loss"] for record in read_metrics(metrics, "valid_loss")]
    print("Held-out loss after each step:", *(f"{loss:.3f}" for loss in losses))
    assert losses[-1] < 0.5 * losses[0]

    folder = export(saved, tmp_path / "hf", "hf")
    loaded = hf.load(folder)
    end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    assert end in torch.tensor(loaded.generation_config.eos_token_id)
    differences = {"hf": logit_difference(loaded, saved, folder)}
    if "lora" in method:
        folder = export(saved, tmp_path / "adapter", "peft")
        assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == name
        loaded = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        differences["peft"] = logit_difference(assert_loads_whole(loaded, folder), saved, folder)
    print("Largest difference in logits:", differences)
    assert max(differences.values()) < 1e-3
