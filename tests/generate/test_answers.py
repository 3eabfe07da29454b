"""Answers equal those of the same tiny models in NumPy, which keep no cache."""

import json
import shutil

import pytest
from support import language_models as tiny
from support.language_models import END, START, greedy
from tokenizers import Tokenizer

import netkiln
from netkiln.errors import InputError, ModelError, UnsupportedError
from netkiln.generate import Generator
from netkiln.quantize import quantize

PROMPT = [40, 41, 77, 90, 12]


@pytest.fixture
def runs(monkeypatch):
    """The count of tokens in each run of a decoder."""
    counts, run = [], netkiln.StatefulModel.run

    def counted(self, inputs):
        counts.append(inputs["input_ids"].size)
        return run(self, inputs)

    monkeypatch.setattr(netkiln.StatefulModel, "run", counted)
    return counts


def configured(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return Generator(folder)


def test_only_what_follows_the_common_start_is_run(folder, runs):
    model = Generator(folder)
    answer = greedy(PROMPT, 4)
    assert list(model.tokens(PROMPT, max_tokens=4)) == answer
    for prompt in ([*PROMPT, *answer, 50, 51], [*PROMPT[:3], 60, 61], PROMPT[:2], [99]):
        assert list(model.tokens(prompt, max_tokens=2)) == greedy(prompt, 2)
    assert runs == [5, 1, 1, 1, 3, 1, 2, 1, 1, 1, 1, 1]


def test_answers_may_be_read_in_turns(folder):
    model, other = Generator(folder), [*PROMPT[:2], 200]
    pairs = list(zip(model.tokens(PROMPT, max_tokens=5), model.tokens(other, max_tokens=5), strict=True))
    assert pairs == list(zip(greedy(PROMPT, 5), greedy(other, 5), strict=True))


def test_a_failed_run_does_not_spoil_the_next(folder):
    model = Generator(folder)
    list(model.tokens(PROMPT))
    with pytest.raises(InputError, match="out of range"):
        list(model.tokens([*PROMPT[:2], 9999]))
    assert list(model.tokens(PROMPT, max_tokens=3)) == greedy(PROMPT, 3)


def test_the_context_bounds_the_prompt_and_the_answer(folder, runs):
    model, prompt = Generator(folder), [4 + at * 7 % 250 for at in range(tiny.CONTEXT - 1)]
    with pytest.warns(UserWarning, match="context of 600 tokens is full"):
        assert list(model.tokens(prompt)) == greedy(prompt, 2)
    assert runs == [512, 87, 1]
    with pytest.raises(InputError, match="the prompt has 601 tokens, but the model's context holds 600"):
        model.tokens([*prompt, 5, 5])


def test_a_model_with_no_cache(tmp_path):
    model = Generator(tiny.write_folder(tmp_path, {"decoder_model": tiny.decoder(cached=False)}, bos_token_id=START))
    assert list(model.tokens(PROMPT, max_tokens=3)) == greedy(PROMPT, 3)
    assert list(model.tokens("", max_tokens=2)) == greedy([START], 2)
    with pytest.raises(InputError, match="no chat template"):
        model.tokens([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("decoders", [["decoder_model_merged"], ["decoder_model", "decoder_with_past_model"]])
def test_an_encoder_and_its_decoders(decoders, tmp_path):
    graphs = {
        f"onnx/{x}": graph for x, graph in tiny.encoder_and_decoders().items() if x in ["encoder_model", *decoders]
    }
    model = Generator(tiny.write_folder(tmp_path, graphs, is_encoder_decoder=True, decoder_start_token_id=7))
    for source in (PROMPT, PROMPT, [9, 8]):
        assert list(model.tokens(source, max_tokens=6)) == greedy([7], 6, source)
    (tmp_path / "onnx/encoder_model.onnx").unlink()
    with pytest.raises(ModelError, match="no encoder_model"):
        Generator(tmp_path)


def test_the_layout_of_genai(folder):
    (folder / "model.onnx").rename(folder / "named.onnx")
    (folder / "other.onnx").touch()
    (folder / "config.json").unlink()
    (folder / "generation_config.json").unlink()
    model = {"context_length": 99, "decoder": {"filename": "named.onnx"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": {"max_length": 8}}))
    assert (list(Generator(folder).tokens(PROMPT)), Generator(folder).context) == (greedy(PROMPT, 3), 99)


def test_a_variant_is_chosen_by_name(folder):
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_q4.onnx")
    (folder / "onnx/model_fp16.onnx").touch()
    assert list(Generator(folder, variant="q4").tokens(PROMPT, max_tokens=2)) == greedy(PROMPT, 2)
    with pytest.raises(ModelError, match=r"the ONNX files are onnx/model_fp16.onnx, onnx/model_q4.onnx"):
        Generator(folder)


def test_quantised_weights_bring_the_precision_int8(folder):
    def has_halved_caches(**options):  # as only that precision has
        return bool(Generator(folder, **options)._network._decoder._model._interface.halved)

    assert has_halved_caches(weight_bits=4) and not has_halved_caches()
    assert not has_halved_caches(weight_bits=4, precision="fp32")
    netkiln.save(quantize(folder / "model.onnx", mode="weights", weight_bits=4).graph, folder / "model.onnx")
    assert has_halved_caches()


def test_text_comes_in_whole_letters(folder):
    model, tokenizer = Generator(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    asked = tokenizer.encode("<user>Hé<end><assistant>").ids
    assert model.encode("Hé") == asked and model.encode("Hé", raw=True) == tokenizer.encode("Hé").ids
    expected = tokenizer.decode(greedy(asked, 12)).rstrip("\N{REPLACEMENT CHARACTER}")
    assert "".join(model.text("Hé")) == expected
    assert list(model._decode([END, *tokenizer.encode("a日本").ids], [], raw=False)) == ["a", "日", "本"]


def test_stop_tokens_and_lengths(folder):
    answer = greedy(PROMPT, 6)
    stop = {"eos_token_id": [9999, answer[2]]}
    assert list(configured(folder, **stop).tokens(PROMPT)) == answer[: answer.index(answer[2])]
    assert len(list(configured(folder, **stop, min_new_tokens=5, max_new_tokens=5).tokens(PROMPT))) == 5
    assert list(configured(folder, max_length=7).tokens(PROMPT)) == answer[:2]
    assert list(configured(folder, max_length=3).tokens(PROMPT, max_tokens=4)) == answer[:4]
    with pytest.raises(InputError, match="max_length is 3"):
        Generator(folder).tokens(PROMPT)
    with pytest.warns(UserWarning, match="does not follow the generation config's num_beams"):
        configured(folder, num_beams=4)


def test_a_seed_repeats_the_draws(folder):
    model = configured(folder, do_sample=True, temperature=50, max_new_tokens=8)
    first, again, other = (list(model.tokens(PROMPT, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    for narrow in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}):
        assert list(model.tokens(PROMPT, **narrow)) == greedy(PROMPT, 8)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "there is no tokenizer.json"),
        ("tokenizer.json", "{}", r"tokenizer.json: this is not a tokenizer"),
        ("config.json", None, "there is no config.json"),
        ("config.json", "{", r"config.json: this is not valid JSON"),
        ("config.json", "[]", "not a JSON object"),
        ("config.json", '{"n_positions": "many"}', '"n_positions" must be a whole number'),
        ("generation_config.json", '{"eos_token_id": [-1]}', '"eos_token_id" must be a token'),
        ("generation_config.json", '{"top_p": 2}', '"top_p" must be a number from 0 to 1'),
        ("tokenizer_config.json", '{"chat_template": 1}', '"chat_template" must be text'),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../a.onnx"}}}', "outside the folder"),
        ("model.onnx", None, "there is no model.onnx"),
        ("model.onnx", "version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_a_missing_or_damaged_piece(name, content, message, folder):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        Generator(folder)


def test_a_model_of_another_kind(folder, request):
    shutil.copy(request.config.rootpath / "examples/digits.onnx", folder / "model.onnx")
    with pytest.raises(UnsupportedError, match='no value for the input "image"'):
        Generator(folder)
    with pytest.raises(InputError, match="give the folder that holds it"):
        Generator(folder / "model.onnx")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"prompt": prompt} for prompt in (5, [1.5], [-1], b"bytes", [{"content": "no role"}], "\ud800", [])),
        *({"temperature": -1}, {"temperature": float("nan")}, {"top_k": 1.5}, {"top_p": 2}, {"seed": "x"}),
        {"max_tokens": -1},
    ],
    ids=ascii,
)
def test_bad_arguments_are_refused_at_once(arguments, pristine):
    with pytest.raises(InputError):
        Generator(pristine).text(**{"prompt": "Hello", **arguments})
