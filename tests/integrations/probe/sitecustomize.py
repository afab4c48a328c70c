"""With this folder on PYTHONPATH, each batch that a trainer gives to Qwen3-VL is tested for leaks between its samples.

One token of the first sample is changed, and a line of PROBE_FILE says how far that moved each part of the logits.
"""

import json
import os

import torch


def _logits(model, arguments):
    # The test's model ties its head to its embeddings. `forward` itself calls no hooks.
    return model.forward(**arguments).last_hidden_state[0] @ model.get_input_embeddings().weight.T


@torch.no_grad()
def _probe(model, _, arguments, output):
    if type(model).__name__ != "Qwen3VLModel" or not model.training:
        return
    end = int(torch.nonzero(arguments["position_ids"][0, 0] == 0)[1])
    changed = arguments["input_ids"].clone()
    changed[0, end - 3] += 1

    def moved(**more):
        return (_logits(model, arguments | more | {"input_ids": changed}) - _logits(model, arguments | more)).abs()

    found = moved()
    control = moved(position_ids=arguments["position_ids"][1:])  # without the row that says where samples end
    line = {"own": found[:end].max(), "neighbours": found[end:].max(), "control": control[end:].max()}
    media = [key for key in ("pixel_values", "pixel_values_videos") if arguments.get(key) is not None]
    about = {"rank": os.environ.get("RANK", "0"), "media": media}
    with open(os.environ["PROBE_FILE"], "a") as file:
        print(json.dumps({key: float(value) for key, value in line.items()} | about), file=file)


torch.nn.modules.module.register_module_forward_hook(_probe, with_kwargs=True)
