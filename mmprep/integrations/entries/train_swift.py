"""One process of `python -m mmprep.integrations.swift sft`."""

if __name__ == "__main__":
    from mmprep.integrations.swift import _train

    _train()

    from torch import distributed

    if distributed.is_initialized():  # Threads of a group that is still open can abort the process as it exits.
        distributed.destroy_process_group()
