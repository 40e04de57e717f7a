"""A tiny SmolVLM against what transformers computes for it, in chats with and without images."""

import base64
import dataclasses
import json
import shutil

import numpy as np
import paddle
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from safetensors.numpy import load_file

from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.data import DistillDataset, JsonlDataset, PreferenceDataset, PromptDataset, Tokenizer
from ppfleetx.data.loading.batches import take_rows
from ppfleetx.data.text.images import image_slots
from ppfleetx.distributed.slices import ArraySource
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.generation import Generator, Sampling, sequences
from ppfleetx.models import build_module
from ppfleetx.models.common.images import BatchImages
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.models.hf.weight_names import their_tensors
from ppfleetx.serving import load_generator
from ppfleetx.serving.protocol import ChatRequest
from tests.models.helpers import assert_figures, expected, sample
from tests.support import layouts, mock_engine
from tests.support.on_device import run_on
from tests.support.runs import FIXTURES, tiny_settings, train, write_config

FOLDER = FIXTURES / "smolvlm"
MODEL, WIDE = FOLDER / "model", FOLDER / "wide.png"
CHATS = [json.loads(line)["messages"] for line in (FOLDER / "rows.jsonl").read_text().splitlines()]
GREEDY = Sampling(max_new_tokens=8, temperature=0)


def config_of(output, optimizer="sgd", dataset=None, **keys):
    keys = {
        "Data.Train.dataset.max_seq_len": 256,
        "Data.Train.sampler.shuffle": False,
        "Global.micro_batch_size": 2,
    } | {key.replace("__", "."): value for key, value in keys.items()}
    settings = tiny_settings(output, FOLDER, optimizer, **keys)
    settings["Data"] = {"Train": settings["Data"]["Train"] | ({"dataset": dataset} if dataset else {})}
    return resolve(settings)


def rows(source, kind=JsonlDataset, **options):
    return kind(source, tokenizer=MODEL, **options)


def asking(index):
    """With absolute paths."""
    return [
        turn
        | {"content": [part | {"path": FOLDER / part["path"]} if "path" in part else part for part in turn["content"]]}
        for turn in CHATS[index][:-1]
    ]


# Data


def test_ids_labels_and_pixels_are_transformers():
    dataset, wanted = rows(FOLDER / "rows.jsonl"), expected("smolvlm")
    for index, (ids, labels) in enumerate(zip(wanted["input_ids"], wanted["labels"], strict=True)):
        tokens, _, targets, mask = dataset[index]
        assert tokens.tolist() == ids
        assert np.where(mask > 0, targets, -100).tolist() == [*labels[1:], -100]
    pixels = np.concatenate([one.picture.pixels() for one in dataset[2].images])
    np.testing.assert_array_equal(pixels, sample("smolvlm")["pixels"])


def test_every_form_of_a_row_gives_the_same_sample(tmp_path):
    content, question, answer = WIDE.read_bytes(), "What is it?", {"role": "assistant", "content": "Noise."}
    url = "data:image/png;base64," + base64.b64encode(content).decode()

    def chat(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": question}]}, answer]

    plain = {"prompt": question, "response": "Noise."}
    forms = [
        {"messages": chat({"type": "image", "image": content})},
        {"messages": chat({"type": "image", "image": Image.open(WIDE)})},
        {"messages": chat({"type": "image_url", "image_url": {"url": url}})},
        {"messages": chat({"type": "image", "text": None}), "images": [str(WIDE)]},
        {"conversations": [{"from": "human", "value": f"<image>{question}"}, answer], "image": str(WIDE)},
        plain | {"image": {"bytes": content, "path": "elsewhere.png"}},
    ]
    parquet.write_table(pyarrow.Table.from_pylist([plain | {"photo": [{"bytes": content}]}]), tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text(f"Prompt,Response,Image\n{question},Noise.,wide.png\n")
    samples = [*map(rows(forms).__getitem__, range(len(forms))), rows(tmp_path / "rows.csv", image_root=FOLDER)[0]]
    samples.append(rows(tmp_path / "rows.parquet", columns={"images": "photo"})[0])
    wanted = rows(FOLDER / "rows.jsonl")[0]
    for found in samples:
        np.testing.assert_array_equal(found, wanted)
        np.testing.assert_array_equal(found.images[0].picture.pixels(), wanted.images[0].picture.pixels())


def test_a_photo_is_turned_upright(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.open(WIDE).save(tmp_path / "turned.jpg", exif=tags)
    Image.open(tmp_path / "turned.jpg").rotate(-90, expand=True).save(tmp_path / "upright.png", exif=b"")
    dataset = rows([{"prompt": "?", "response": "!", "image": path} for path in sorted(tmp_path.iterdir())])
    turned, upright = (dataset[index].images[0].picture for index in range(2))
    assert turned.grid == upright.grid == (2, 1)
    np.testing.assert_array_equal(turned.pixels(), upright.pixels())


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "lost.png"}, "row 1: the image .*lost.png does not exist"),
        ({"image": __file__}, "no format that Pillow knows"),
        ({"image": "https://example.invalid/a.png"}, "not fetched"),
        ({"image": 3}, "a path, bytes or a data: URL"),
        ({"prompt": "<image>?"}, '1 places for images.*"images" has 0'),
        ({"prompt": "<image>?", "images": [WIDE, WIDE]}, '1 places for images.*"images" has 2'),
        ({"response": "<image>", "image": WIDE}, "assistant's turn has an image"),
        ({"images": [np.zeros((4, 4, 3), np.uint8)]}, "row 1: an image is a path, bytes or a data: URL"),
        ({"input_ids": [1, 2], "image": WIDE}, "Images need a chat"),
        ({"images": [WIDE] * 3}, r"images end at token \d+, beyond max_seq_len \(40\)"),
    ],
)
def test_a_wrong_row_is_named(row, words):
    with pytest.raises(DataError, match=words):
        rows([{"prompt": "?", "response": "!"} | row], max_seq_len=40)


def test_what_cannot_see_images_says_so(notices):
    text = FIXTURES / "llama" / "model"
    with pytest.raises(DataError, match="line 1: message 1 has an image"):
        JsonlDataset(FOLDER / "rows.jsonl", tokenizer=text)
    JsonlDataset([{"prompt": "?", "response": "!", "images": ["a.png"]}], tokenizer=text)
    assert "the images are not read" in notices[-1]
    for kind in (DistillDataset, PreferenceDataset):
        with pytest.raises(DataError, match=f"{kind.__name__} does not read"):
            rows([{"prompt": "?", "chosen": "a", "rejected": "b", "images": [WIDE]}], kind)
    request = ChatRequest(messages=[{"role": "user", "content": [{"type": "image", "path": str(WIDE)}]}])
    with pytest.raises(DataError, match="message 1 has an image"):
        request.prompts(Generator(*load_language_model(MODEL)))


def test_a_batch_keeps_its_images_when_split_and_is_refused_without(tmp_path):
    config = config_of(tmp_path)
    module = build_module(config)
    EagerEngine(config, module, mode="eval").load()
    dataset = rows(FOLDER / "rows.jsonl")
    whole = dataset.collate_fn([dataset[index] for index in range(3)])
    part, alone = take_rows(whole, 2, 3, 3), dataset.collate_fn([dataset[2]])
    assert float(module.training_step(part).sum) == pytest.approx(float(module.training_step(alone).sum), rel=1e-6)
    with pytest.raises(DataError, match="has image tokens, but no"):
        module.training_step(list(whole))
    whole.tokens = np.roll(whole.tokens, 1, axis=1)
    with pytest.raises(DataError, match="no longer where its images are"):
        module.training_step(whole)


# The model


def test_logits_are_transformers():
    model, _ = load_language_model(MODEL)
    row, wanted = rows(FOLDER / "rows.jsonl")[2], sample("smolvlm")
    features = model.vision(paddle.to_tensor(wanted["pixels"])), image_slots([row.images], len(row[0]))[1]
    logits = model.head(model.hidden_states(paddle.to_tensor(row[0][None]), image_features=features))
    np.testing.assert_allclose(logits.numpy()[0, -16:], wanted["logits"], atol=2e-5)


def test_greedy_answers_are_transformers_in_one_batch(monkeypatch):
    monkeypatch.setattr(sequences, "PROMPT_CHUNK", 7)  # Chunks end within images.
    generator = Generator(*load_language_model(MODEL))
    prompts = [generator.chat_prompt(asking(index)) for index in range(3)]
    assert [one.token_ids for one in generator.generate(prompts, GREEDY)] == expected("smolvlm")["greedy"]


def test_equal_tokens_with_other_images_are_other_prompts():
    generator, sampling = Generator(*load_language_model(MODEL)), Sampling(max_new_tokens=2, temperature=0, logprobs=0)
    images = Image.open(WIDE), Image.new("RGB", (41, 13), "red")
    prompts = [
        generator.chat_prompt([{"role": "user", "content": [{"type": "image", "image": one}]}]) for one in images
    ]
    together = [one.logprobs[0].logprob for one in generator.generate(prompts, sampling)]
    alone = [generator.generate([one], sampling)[0].logprobs[0].logprob for one in prompts]
    assert prompts[0] == prompts[1]
    assert together == pytest.approx(alone, abs=1e-5)
    assert abs(together[0] - together[1]) > 1e-3


def test_the_command_answers_about_an_image(capsys):
    options = ["--temperature", "0", "--max-new-tokens", "8"]
    assert not main(["generate", str(MODEL), "--image", str(WIDE), "--prompt", "What is it?", *options])
    assert capsys.readouterr().out == Tokenizer.load(MODEL).decode(expected("smolvlm")["greedy"][0]) + "\n"


def gradient_error(folder, **keys):
    """The largest of any weight, from one step at a rate of 1."""
    keys |= {"Engine.max_steps": 1, "Optimizer": {"name": "SGD", "lr": {"learning_rate": 1.0}}}
    after = ArraySource(train(config_of(folder, **keys)).weights)
    before, wanted = load_file(MODEL / "model.safetensors"), load_file(FOLDER / "gradients.safetensors")
    found = {name: before[name] - one for name, one in their_tensors(Pretrained(MODEL).spec.weight_map(), after)}
    assert found.keys() == wanted.keys()
    # The keys' biases have no gradient but rounding.
    return max(np.abs(found[name] - one).max() / max(np.abs(one).max(), 2e-3) for name, one in wanted.items())


@pytest.mark.parametrize(
    "keys", [{}, {"Data.Train.dataset.packing": True, "Global.micro_batch_size": 8, "Model.use_recompute": True}]
)
def test_every_gradient_is_transformers(tmp_path, keys):
    assert gradient_error(tmp_path, **keys) < 1e-4


def test_a_frozen_tower_is_converted_unchanged(tmp_path):
    run = train(config_of(tmp_path / "run", Model__freeze_vision=True))
    assert_figures(run.records, expected("smolvlm")["frozen"])
    convert_to_hf(str(tmp_path / "run"), tmp_path / "converted")
    before, after = (load_file(folder / "model.safetensors") for folder in (MODEL, tmp_path / "converted"))
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) == ("vision_model" in name) for name in before)
    ours, theirs = Pretrained(tmp_path / "converted"), Pretrained(MODEL)
    assert ours.spec.architecture() == theirs.spec.architecture()
    assert ours.tokenizer.images == theirs.tokenizer.images


def test_the_longest_edge_reaches_the_data_and_the_checkpoint(tmp_path):
    keys = {"Model.image_longest_edge": 16, "Engine.max_steps": 1, "Model.lora": {"rank": 2}}
    train(config_of(tmp_path, **keys))
    dataset = JsonlDataset(FOLDER / "rows.jsonl", tokenizer=tmp_path)
    assert dataset[0].images[0].picture.grid == (0, 0)
    assert config_of(tmp_path, **keys).Data.Train.dataset.image_longest_edge == 16


def test_a_processor_that_does_not_fit_is_refused(tmp_path):
    copy = shutil.copytree(MODEL, tmp_path / "model")
    saved = json.loads((copy / "processor_config.json").read_text())
    (copy / "processor_config.json").write_text(json.dumps(saved | {"image_seq_len": 9}))
    with pytest.raises(ConfigError, match=r"16 pixels into 4 tokens, but .* says 16 and 9"):
        load_language_model(copy)


def test_settings_for_images_that_do_not_hold_are_named(tmp_path, notices):
    keys = {"Model.image_longest_edge": 16, "Model.lora": {"rank": 2}, "Model.freeze_vision": False}
    module = build_module(config_of(tmp_path, **keys))
    module.check_dataset(rows(FOLDER / "rows.jsonl", image_longest_edge=16))
    assert "freeze_vision: false has no effect" in notices[-1]
    module.check_dataset(rows(FOLDER / "rows.jsonl"))
    assert "prepares images otherwise" in notices[-1]


def test_a_teacher_sees_the_students_images_or_is_refused(tmp_path):
    keys = {"Model.module": "DistillModule", "Engine.max_steps": 1}
    run = train(config_of(tmp_path / "same", Model__teacher={"pretrained": str(MODEL)}, **keys))
    assert run.records[0]["loss"] == pytest.approx(0, abs=1e-6)

    dataset = rows(FOLDER / "rows.jsonl")
    taught, spec = dataset.collate_fn([dataset[0]]), Pretrained(MODEL).spec
    with pytest.raises(ConfigError, match=r"into 16 tokens, but .* says 16 and 4"):
        BatchImages.of(taught, taught.check_on_host(), dataclasses.replace(spec, scale_factor=1))

    def anything(route, body):
        scored = [{str(token): {"logprob": -3.0} for token in range(2)}] * len(body.get("prompt", ()))
        return (200, {"choices": [{"prompt_logprobs": scored}]}) if scored else None

    with mock_engine.running(FIXTURES / "llama" / "model") as engine:
        engine.before, engine.context = anything, 512
        served = {"Model.teacher_server": {"url": engine.url}, "Model.teacher_top_k": 2}
        with pytest.raises(DataError, match=r"has images, and Model\.teacher_server is sent only token ids"):
            train(config_of(tmp_path / "served", **keys, **served))


@pytest.mark.exhaustive
def test_peft_computes_with_a_runs_adapter_what_the_run_does(tmp_path):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    train(config_of(tmp_path / "run", "adamw", Engine__max_steps=2, Model__lora={"rank": 2, "targets": ["all-linear"]}))
    assert not main(["convert", str(tmp_path / "run"), str(tmp_path / "adapter"), "--to", "peft"])
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "adapter")
    chat = json.loads(json.dumps(asking(0), default=str))
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    base = transformers.AutoModelForImageTextToText.from_pretrained(MODEL)
    with torch.no_grad():
        before = base(**inputs).logits[0, -1].log_softmax(-1)
        after = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**inputs).logits[0, -1].log_softmax(-1)
    assert (after - before).abs().max() > 1e-2
    for source in ("run", "adapter"):
        generator = Generator(*load_language_model(tmp_path / source))
        (answer,) = generator.generate([generator.chat_prompt(chat)], dataclasses.replace(GREEDY, logprobs=0))
        assert answer.logprobs[0].logprob == pytest.approx(float(after[answer.token_ids[0]]), abs=1e-4)


# Layouts


class Watch(Callback):
    def on_step_end(self, engine, step):
        self.pictures = len(engine.module._last[2][2].images.pictures)
        weights = engine.learner.executor.updated_weights()
        self.split = any(sharded or one.split for one, sharded in weights.items() if one.name.startswith("vision."))


def in_layouts(folder, names):
    found = {}
    for name in names:
        layout, _, option = name.partition(" ")
        keys = layouts.layout_keys(layout) | {"Model.freeze_vision": option == "frozen"}
        keys |= {"Model.shard_vision": option != "unsharded", "Model.use_recompute": option == "recomputed"}
        optimizer = "sgd" if option == "frozen" else "adamw"
        run = train(config_of(folder / name, optimizer, Engine__max_steps=3, **keys), [watch := Watch()])
        found[name] = layouts.difference(run.records, FOLDER, "frozen" if option == "frozen" else "adamw")
        if not option:
            found[name] = max(found[name], gradient_error(folder / name / "step", **keys))
        if "pp2" not in layout and option != "frozen":
            assert watch.split == (option != "unsharded" and ("stage" in layout or "mp2" in layout))
    return found


def with_no_images_on_one_rank(folder):
    config = config_of(folder, Engine__max_steps=1, Global__micro_batch_size=4, **layouts.layout_keys("stage3"))
    run = train(config, [watch := Watch()])
    assert layouts.difference(run.records, FOLDER, "sgd") < layouts.TOLERANCE
    return watch.pictures


def test_one_rank_has_no_images(tmp_path):
    assert run_on("cpu", with_no_images_on_one_rank, 2, tmp_path) == [3, 0]


TWO_RANKS = ["dp2", "stage1", "stage2", "stage3", "mp2", "mp2+sequence", "pp2", "pp2+interleaved", "cp2"]
TWO_RANKS += [f"{layout} {option}" for layout in ("stage2", "stage3", "mp2") for option in ("frozen", "unsharded")]
TWO_RANKS += ["pp2 frozen", "stage3 recomputed", "mp2+sequence unsharded"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("device", "ranks", "names"),
    [("cpu", 2, TWO_RANKS), ("cpu", 4, ["mp2+stage3", "dp2+pp2"]), ("standin", 2, ["stage3", "mp2", "pp2"])],
)
def test_layouts_give_transformers_update(tmp_path, device, ranks, names):
    for found in run_on(device, in_layouts, ranks, tmp_path, names, timeout=900):
        print(found)
        assert max(found.values()) < layouts.TOLERANCE


# Reinforcement learning


def first_token(rollout):
    return rollout.own_ids[0] % 7


def rl_config(folder, module="GRPOModule", **keys):
    prompts = [{"messages": chat[:1], "follow_ups": ["More"]} for chat in CHATS[:4]]
    prompts = [*prompts, *({"prompt": text} for text in "abcd")]
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"prompts{paddle.distributed.get_rank()}.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    model = {"module": module, "pretrained": str(MODEL), "reward": {"function": f"{__file__}:first_token"}}
    model |= {"group_size": 2, "kl_coef": 0.1}
    model |= {"rollout": {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 2}}
    dataset = {"name": "PromptDataset", "path": str(path), "chat": True, "image_root": str(FOLDER)}
    return config_of(folder / "run", dataset=dataset, **{"Model": model, "Engine.max_steps": 2} | keys)


def rl_figures(folder, names):
    found = []
    for name in names:
        run = train(rl_config(folder / name, **layouts.layout_keys(name)))
        assert max(run.column("logprob_gap")) < 1e-5
        found.append([run.column(key) for key in ("reward", "kl", "grad_norm")])
    return found


@pytest.mark.parametrize("module", ["GRPOModule", "PPOModule"])
def test_rollouts_and_training_see_the_same_images(tmp_path, module):
    run = train(rl_config(tmp_path, module, Model__packing=module == "GRPOModule"))
    assert max(run.column("logprob_gap")) < 1e-5
    assert run.column("kl")[0] < 1e-9 < run.column("kl")[1]
    before = load_file(MODEL / "model.safetensors")["model.vision_model.post_layernorm.bias"]
    assert np.abs(run.weights["vision.norm.bias"] - before).max() > 1e-4


@pytest.mark.exhaustive
def test_grpo_is_the_same_in_each_layout(tmp_path):
    (wanted,) = rl_figures(tmp_path, ["one"])
    for found in run_on("cpu", rl_figures, 2, tmp_path, ["dp2", "stage2", "stage3", "mp2", "pp2", "cp2"], timeout=900)[
        0
    ]:
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_rl_refuses_what_would_not_see_the_images(tmp_path):
    dataset = rows([{"prompt": "?"}, {"prompt": "?", "image": WIDE}], PromptDataset)
    for key, value in {"Model.rollout.engine": "vllm", "Model.reward.pretrained": "scorer"}.items():
        with pytest.raises(ConfigError, match=f"row 2 has an image.*{key}"):
            build_module(rl_config(tmp_path, **{key: value})).check_dataset(dataset)


# Other commands


@pytest.mark.exhaustive
def test_half_precision_and_workers_follow_transformers(tmp_path):
    keys = {"Engine.mix_precision": {"enable": True, "dtype": "bfloat16"}, "Data.Train.loader.num_workers": 1}
    run = train(config_of(tmp_path, "adamw", Engine__max_steps=2, **keys))
    assert layouts.difference(run.records, FOLDER, "adamw") < 2e-2


@pytest.mark.exhaustive
def test_inspect_plan_and_an_export_of_the_text(tmp_path, capsys):
    settings = tiny_settings(tmp_path / "run", FOLDER, Data__Train__dataset__max_seq_len=256)
    config = write_config(tmp_path / "config.yaml", settings)
    assert not main(["inspect", "-c", config, "--mode", "Train", "--samples", "1"])
    assert "<fake_token_around_image>What is it?<end_of_utterance>a:⟦Noise." in capsys.readouterr().out
    assert not main(["plan", "-c", config, "--devices", "2", "--memory", "8GiB"])
    assert not main(["export", "-c", config])
    generator = load_generator(tmp_path / "run" / "export")
    (answer,) = generator.generate([generator.chat_prompt(asking(1))], GREEDY)
    assert answer.token_ids == expected("smolvlm")["greedy"][1]
    with pytest.raises(DataError, match="An export holds none"):
        generator.generate([generator.chat_prompt(asking(0))])
