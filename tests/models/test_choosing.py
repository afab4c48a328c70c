"""Which family a checkpoint gets, and which checkpoints are refused, from their JSON files."""

import json
from pathlib import Path

import pytest
import transformers

from mmprep.config.checkpoint import Checkpoint
from mmprep.errors import UsageError
from mmprep.models.choosing import detect_family, own_code_of
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.text_llm import TextLLM
from tests.support.building import run
from tests.support.rows import chat, write_rows

CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}


def saved(folder, name="model", **files):
    for stem, settings in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(settings))
    return Checkpoint(name, folder)


@pytest.mark.parametrize(
    ("name", "config", "advice"),
    [
        ("OpenGVLab/InternVL3-8B", CODE | {"model_type": "internvl_chat"}, "Use OpenGVLab/InternVL3-8B-hf, its"),
        ("runs/mine", CODE | {"model_type": "internvl_chat"}, "an InternVL whose name ends in -hf"),
        ("liuhaotian/llava-v1.5-13b", {"model_type": "llava", "mm_vision_tower": "clip"}, "llava-hf/llava-1.5-13b-hf"),
        ("openbmb/MiniCPM-V-2_6", CODE | {"model_type": "minicpmv"}, "MiniCPM-V 4.6"),
        ("microsoft/Phi-3-vision-128k-instruct", CODE | {"model_type": "phi3_v"}, "type phi3_v. Use a conversion"),
        ("mine", CODE | {"model_type": "llama", "architectures": ["OwnLlamaModel"]}, "class OwnLlamaModel"),
        ("mine", {"model_type": "qwen2", "mm_vision_tower": "siglip"}, "original LLaVA"),
    ],
)
def test_a_checkpoint_that_needs_its_own_code_is_refused(name, config, advice, tmp_path):
    with pytest.raises(UsageError, match="needs its own code") as caught:
        detect_family(saved(tmp_path, name, config=config))
    assert advice in str(caught.value)


def test_a_processor_that_transformers_lacks_is_refused(tmp_path):
    processor = {"auto_map": {"AutoProcessor": "own.OwnProcessor"}}
    with pytest.raises(UsageError, match="lacks the processor OwnProcessor"):
        detect_family(saved(tmp_path, config={"model_type": "gemma3"}, processor_config=processor))


def test_no_type_of_transformers_is_refused_for_a_leftover_auto_map(tmp_path):
    from transformers.models.auto import modeling_auto

    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    for model_type, name in classes.items():
        assert not own_code_of(saved(tmp_path, config=CODE | {"model_type": model_type, "architectures": [name]}))
    assert isinstance(detect_family(saved(tmp_path, config=CODE | {"model_type": "phi3"})), TextLLM)


@pytest.mark.parametrize("more", [{"is_causal": False}, {"use_bidirectional_attention": True}, {"vision_config": {}}])
def test_a_text_type_with_unusual_settings_is_left_to_the_trial(more, tmp_path):
    assert isinstance(detect_family(saved(tmp_path, config={"model_type": "gemma2"} | more)), ProcessorFamily)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"no config\.json with a model_type"):
        detect_family(saved(tmp_path))


@pytest.mark.slow
def test_none_of_the_code_runs(build, tmp_path):
    (folder := tmp_path / "model").mkdir()
    saved(folder, config=CODE | {"model_type": "own"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    write_rows(build.manifest, [chat("a", "b")])
    assert "needs its own code" in " ".join(run(*build.command(model=folder), code=2).stderr.split())
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_template_in_processor_config_wins_as_in_transformers(checkpoint, tmp_path):
    source = Checkpoint("model", Path(checkpoint("qwen3_vl")))
    source.copy_files([path.name for path in source.folder.iterdir()], tmp_path)
    ours = saved(tmp_path, processor_config=source.json("processor_config.json") | {"chat_template": "NESTED"})
    assert (tmp_path / "chat_template.jinja").exists()
    assert ours.chat_template() == transformers.AutoProcessor.from_pretrained(tmp_path).chat_template == "NESTED"


@pytest.mark.parametrize(
    "config",
    [
        transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]),
        transformers.HubertConfig(architectures=["HubertModel"]),
        transformers.PretrainedConfig(architectures=["NewForCTC"]),
    ],
    ids=["fine-tuned", "pre-trained", "unknown"],
)
def test_ctc_models_are_refused_as_such(config, tmp_path):
    with pytest.raises(UsageError, match="CTC models are not supported"):
        detect_family(saved(tmp_path, config=config.to_dict()))
