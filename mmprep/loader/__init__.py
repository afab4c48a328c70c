"""A training job reads batches through these modules, which need no decoder and no tokenizer."""
