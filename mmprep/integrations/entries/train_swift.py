"""One process of `python -m mmprep.integrations.swift sft`."""

if __name__ == "__main__":
    from mmprep.integrations.swift import _train

    _train()
