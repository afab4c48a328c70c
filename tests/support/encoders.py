"""Tiny random codecs, VAEs, pipelines and speech models, saved as their real ones are."""

import diffusers
import torch
import transformers

from tests.support.checkpoints import VOCABULARY

MIMI, SD_VAE, T5 = "kyutai/mimi", "stabilityai/sd-vae-ft-mse", "google-t5/t5-small"
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_MIMI = _LAYERS | {"num_key_value_heads": 2, "num_filters": 2, "upsample_groups": 32, "num_quantizers": 4}
_MIMI |= {"codebook_size": 64, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
CSM_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}[{{ message.role }}]{{ message.content[0].text }}{{ eos_token }}"
    "{% if message.content | length > 1 %}<|AUDIO|><|audio_eos|>{% endif %}{% endfor %}"
)


def _with_codebooks(model):
    """A new codec's codebooks are all zeros, which gives the same code for everything."""
    for name, values in model.named_buffers():
        if name.endswith((".embed", ".embed_sum")):
            values.normal_(std=1e-3)
    for name, values in model.named_parameters():
        if "bias" in name:  # It would drown the input.
            values.data.zero_()
    return model


def save_codec(folder, model_type="mimi", seed=0):
    torch.manual_seed(seed)
    settings = {
        "mimi": _MIMI,
        "encodec": {"hidden_size": 16, "num_filters": 2, "codebook_size": 64, "target_bandwidths": [0.9, 1.8]},
        "dac": {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "n_codebooks": 4, "codebook_size": 64},
    }[model_type]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    _with_codebooks(model).save_pretrained(folder)
    extractor = transformers.DacFeatureExtractor if model_type == "dac" else transformers.EncodecFeatureExtractor
    extractor(sampling_rate=model.config.sampling_rate).save_pretrained(folder)
    return str(folder)


def save_csm(folder, codec):
    tokenizer = transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_eos|>"], special_tokens=True)
    tokenizer.chat_template = None
    audio, end = tokenizer.convert_tokens_to_ids(["<|AUDIO|>", "<|audio_eos|>"])
    shared = _LAYERS | {"num_key_value_heads": 1, "num_codebooks": 4, "vocab_size": 67, "initializer_range": 0.2}
    config = transformers.CsmConfig(
        **shared,
        text_vocab_size=len(tokenizer),
        depth_decoder_config=shared | {"backbone_hidden_size": 32},
        codec_config=_MIMI | {"model_type": "mimi"},
        audio_token_id=audio,
        audio_eos_token_id=end,
        pad_token_id=2,
        bos_token_id=1,
        codebook_pad_token_id=66,
    )
    model = transformers.CsmForConditionalGeneration(config).eval()
    model.codec_model = transformers.AutoModel.from_pretrained(codec)
    processor = transformers.CsmProcessor(
        transformers.AutoFeatureExtractor.from_pretrained(codec), tokenizer, chat_template=CSM_TEMPLATE
    )
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def wan_pipeline():
    torch.manual_seed(0)
    text = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 32_128}
    return diffusers.WanPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained(T5),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**text)).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=24, text_dim=32, freq_dim=32, ffn_dim=64, num_layers=1
        ),
    )


def hunyuan_pipeline():
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(VOCABULARY, padding_side="right")
    text = _LAYERS | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    vae = diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2)
    return diffusers.HunyuanVideoPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**text | {"num_hidden_layers": 3})).eval(),
        tokenizer_2=tokenizer,
        text_encoder_2=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text | {"hidden_size": 8})).eval(),
        vae=vae.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=None,
    )
