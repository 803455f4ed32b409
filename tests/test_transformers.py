"""Our models where transformers expects a vocoder, and without pwgan."""

import numpy as np
import pytest
import torch
import transformers
from helpers import TINY, python, sung, tiny

from pwgan.model_folder import load_for_rendering, load_model, model_files, write_model

WITHOUT_PWGAN = """
import sys
sys.modules.update(pwgan=None, modeling_pwgan=None, processing=None)  # importing any of them now fails
import torch
from transformers import AutoFeatureExtractor, AutoModel
for folder in sys.argv[1:]:
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=True)
    inputs = extractor(torch.ones(999).numpy(), return_tensors="pt")
    assert model(**inputs).shape == (1, 1024)
    mel, expected = torch.load(f"{folder}/expected.pt")
    torch.testing.assert_close(model(mel, seed=0), expected)
"""


def test_a_folder_loads_where_pwgan_is_not_installed(tmp_path):
    names = ["harmonic_stack", "hifigan", "melgan", "style_melgan", "vocos"]
    for name in names:
        write_model(tmp_path / name, model := tiny(name), None, "")
        torch.save((mel := sung(9)[0], model(mel, seed=0)), tmp_path / name / "expected.pt")
    python("-c", WITHOUT_PWGAN, *(tmp_path / name for name in names), cwd=tmp_path)


@pytest.fixture
def speech_model():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
    }
    config = transformers.SpeechT5Config(
        vocab_size=9,
        hidden_size=16,
        speech_decoder_prenet_units=8,
        speech_decoder_postnet_units=8,
        speaker_embedding_dim=4,
        **sizes,
    )
    torch.manual_seed(0)
    return transformers.SpeechT5ForTextToSpeech(config).eval()


@pytest.mark.parametrize("name", ["harmonic", "hifigan"])
def test_as_the_vocoder_of_generate_speech(name, speech_model):
    ids, speakers, options = (
        torch.full((2, 5), 4),
        torch.ones(2, 4),
        {"vocoder": tiny(name), "threshold": 9.0, "maxlenratio": 2.0},
    )
    assert speech_model.generate_speech(ids[:1], speakers[:1], **options).shape == (10 * 128,)
    waves, lengths = speech_model.generate_speech(ids, speakers, return_output_lengths=True, **options)
    assert waves.shape == (2, 1280) and lengths == [1280, 1280]


def test_in_the_text_to_audio_pipeline(speech_model):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"la": 4, "?": 3}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids"])
    pipeline = transformers.pipeline("text-to-audio", model=speech_model, tokenizer=tokenizer, vocoder=tiny("noise"))
    result = pipeline("la", forward_params={"speaker_embeddings": torch.ones(1, 4), "threshold": 9.0})
    assert result["sampling_rate"] == 24000 and result["audio"].size == 20 * 128


@pytest.mark.parametrize("name", TINY)
def test_the_plain_module_renders_as_the_model_does(name, tmp_path):
    write_model(tmp_path, tiny(name).to(torch.bfloat16), None, "")
    plain, model, mel = load_for_rendering(str(tmp_path)), load_model(str(tmp_path)), sung(9)[0]
    assert not isinstance(plain, transformers.PreTrainedModel)
    assert torch.equal(plain(mel, seed=0), model(mel, seed=0))


def test_weights_in_shards_render(tmp_path):
    (model := tiny("noise")).save_pretrained(tmp_path, max_shard_size="9KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(load_for_rendering(str(tmp_path))(mel := sung(9)[0], seed=0), model(mel, seed=0))


def test_synthesize_spares_the_import_of_the_model_code(tiny_folder, tmp_path):
    np.save(tmp_path / "a.npy", sung(9)[0])
    script = (
        "import sys, pwgan.cli; assert not pwgan.cli.main(); assert 'transformers.modeling_utils' not in sys.modules"
    )
    python("-c", script, "synthesize", tmp_path / "a.npy", "-o", tmp_path, "--model", tiny_folder)
    assert (tmp_path / "a.wav").exists()


def test_a_models_files_are_those_that_its_own_release_wrote(tmp_path):
    write_model(tmp_path, tiny("hifigan"), None, "")
    written = {path.name for path in tmp_path.iterdir()}
    assert {name for name in model_files() if "/" not in name} == written
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("modeling_pwgan.", "modeling_hifigan."))
    (tmp_path / "modeling_pwgan.py").rename(tmp_path / "modeling_hifigan.py")
    (tmp_path / "families.py").write_text("# the user's")
    pushed = {name for name in model_files(tmp_path) if "/" not in name}
    assert pushed == written - {"modeling_pwgan.py"} | {"modeling_hifigan.py"}
