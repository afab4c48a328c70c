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
_MEL_128 = {"feature_extractor": {"feature_size": 128}}

# A type → settings for its "config", its "processor" or a part of that, the tokenizer's named "tokens", the template's
# "placeholders", and the tokens whose "ids" the config has.
OVERRIDES = {
    **dict.fromkeys(("glm46v", "glm4v", "glm4v_moe", "glm5_next", "glm_ocr", "glmga"), _GLM),
    **dict.fromkeys(("audioflamingo3", "musicflamingo", "glmasr", "qwen2_audio", "voxtral"), _MEL_128),
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
}
