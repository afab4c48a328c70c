"""One process of `python -m mmprep.integrations.llamafactory train`, on several devices."""

if __name__ == "__main__":
    from mmprep.integrations.llamafactory import _train

    _train()
