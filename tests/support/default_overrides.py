"""What `default_checkpoints` cannot find by rule: where a model type's defaults are missing, or disagree."""

# These types have no processor, or not all its parts, under their own name. Their checkpoints name those of another.
BORROWED = {
    "cosmos3_omni": "qwen3_vl",
    "diffusion_gemma": "gemma4",
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "musicflamingo": "audioflamingo3",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
# Their configs give ranges of the vocabulary to media.
FIXED_VOCABULARIES = ("apertus1p5", "chameleon", "emu3", "gemma3n", "t5gemma2")
PART_CLASSES = {"feature_extractor": {"nemotron_h_omni": "ParakeetFeatureExtractor"}}

_GLM_TOKENS = {
    f"{kind}_{role}": f"<|{word}_of_{kind}|>"
    for kind in ("image", "video")
    for role, word in (("start", "begin"), ("end", "end"))
}
_GLM = {
    "tokens": {f"{role}_token": token for role, token in _GLM_TOKENS.items()},
    "placeholders": {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")},
}
_GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 16, 16, 16]}
_MEL_128 = {"feature_extractor": {"feature_size": 128}}
_OMNI_IDS = {f"{media}_{role}_token_id": 0 for media in ("vision", "audio") for role in ("start", "end")}
_OMNI = _MEL_128 | {
    "tokens": {
        f"{media}_{name}_token": f"<|{media}_{role}|>"
        for media in ("vision", "audio")
        for name, role in (("bos", "start"), ("eos", "end"))
    },
    "placeholders": {
        kind: f"<|{media}_start|><|{kind}|><|{media}_end|>"
        for kind, media in (("image", "vision"), ("video", "vision"), ("audio", "audio"))
    },
}
_TIMED = {"video_processor": {"return_metadata": True}}


def _vision(**settings):
    return {"config": {"vision_config": settings}}


def _text(**settings):
    return {"config": {"text_config": settings}}


# A type → settings for its "config", its "processor" or a part of that, the tokenizer's named "tokens", the template's
# "opening" and "placeholders", and the tokens whose "ids" the config has.
OVERRIDES = {
    **dict.fromkeys(("glm5_next", "glm_ocr"), _GLM),
    **dict.fromkeys(("glm46v", "glm4v", "glmga"), _GLM | _text(rope_parameters=_GLM_ROPE)),
    "glm4v_moe": _GLM | _text(rope_parameters=_GLM_ROPE, head_dim=128, num_attention_heads=32),
    **dict.fromkeys(("audioflamingo3", "musicflamingo", "glmasr", "nemo_speechlm", "qwen2_audio", "voxtral"), _MEL_128),
    **dict.fromkeys(("cosmos3_edge", "muse_glimmer", "muse_spark"), _TIMED),
    **dict.fromkeys(("idefics3", "smolvlm"), _vision(image_size=364, patch_size=14)),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), _OMNI | {"config": {"thinker_config": _OMNI_IDS}}),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), _OMNI | {"config": _OMNI_IDS}),
    "idefics": {"opening": "<s>"},
    "mllama": {"opening": "<s>"},
    "aria": _vision(image_size=980, patch_size=14),
    "aya_vision": _vision(image_size=364, patch_size=14),
    "cohere_compass": _text(rope_parameters={"full_attention": {"rope_type": "default", "rope_theta": 1e4}}),
    "deepseek_ocr2": _text(num_hidden_layers=2, mlp_layer_types=["dense", "sparse"]),
    "ernie4_5_vl_moe": {"video_processor": {"draw_on_frames": False}},
    "qianfan_ocr": {"placeholders": {"image": "<image>"}, "image_processor": {"size": {"height": 448, "width": 448}}},
    "step3p7": _text(sliding_window=512),
    "vipllava": {"processor": {"num_additional_image_tokens": 0}},
    "molmo2": {"opening": "<s>", "ids": {"image_patch": "<im_patch>"}},
    "ovis2": {"ids": {"image": "<IMG_ATOM>"}},
    "fast_vlm": {"processor": {"patch_size": 64}},
    "gemma4": {"config": {"vision_config": {}, "audio_config": {}}},
    "gemma4_unified": {"config": {"vision_config": {}, "audio_config": {}}},
    "granite4_vision": {
        "config": {
            "vision_config": {"image_size": 384, "patch_size": 16},
            "deepstack_layer_map": [[-1, 0]],
            "downsample_rate": "4/8",
        }
    },
    "hunyuan_vl": _text(head_dim=128, rope_parameters=_MROPE)
    | {"placeholders": {"image": "<|image_start|><|image|><|image_end|>"}},
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    "mistral_large4": {"processor": {"patch_size": 14, "spatial_merge_size": 2}},
    "paligemma": {"image_processor": {"image_seq_length": 256}},
    "perception_lm": {"processor": {"patch_size": 14}},
}
