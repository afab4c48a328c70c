"""What a training job imports. It needs no decoder and no tokenizer."""
