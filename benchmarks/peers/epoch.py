"""Time epochs of a trainer's own data path, in its own environment, and print the median with its patches as JSON.

Arguments: "swift" or "llamafactory", the model, a manifest of rows with one video each, and the number of epochs.
"""

import json
import os
import sys
import time
from statistics import median

import torch


def swift_path(model, manifest):
    from swift import get_processor, get_template

    template = get_template(get_processor(model, model_type="qwen3_vl"), template_type="qwen3_vl", max_length=10**6)
    template.set_mode("train")
    with open(manifest) as file:
        lines = list(file)
    return lambda: [template.encode(json.loads(line)) for line in lines]


def llamafactory_path(model, manifest):
    from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    folder = os.path.dirname(manifest)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    about = {"file_name": manifest, "formatting": "sharegpt", "tags": tags}
    with open(f"{folder}/dataset_info.json", "w") as file:
        json.dump({"clips": about | {"columns": {"messages": "messages", "videos": "videos"}}}, file)
    settings = {"model_name_or_path": model, "dataset": "clips", "dataset_dir": folder, "output_dir": f"{folder}/run"}
    settings |= {"template": "qwen3_vl_nothink", "cutoff_len": 10**6, "video_max_pixels": 131_072, "use_cpu": True}
    model_arguments, data, training, *_ = get_train_args(settings | {"do_train": True, "report_to": "none"})
    loaded = load_tokenizer(model_arguments)
    template = get_template_and_fix_tokenizer(loaded["tokenizer"], data)
    # It tokenizes once, which is not timed. Its collator then decodes in every epoch.
    rows = get_dataset(template, model_arguments, data, training, stage="sft", **loaded)["train_dataset"]
    collator = SFTDataCollatorWith4DAttentionMask(template=template, **loaded)
    return lambda: [collator([row]) for row in rows]


name, model, manifest, repeats = sys.argv[1:]
epoch, seconds = {"swift": swift_path, "llamafactory": llamafactory_path}[name](model, manifest), []
torch.set_num_threads(1)  # as in a DataLoader's worker
for _ in range(int(repeats)):
    start = time.process_time()
    patches = sum(len(batch["pixel_values_videos"]) for batch in epoch())
    seconds.append(time.process_time() - start)
print(json.dumps({"cpu": median(seconds), "patches": patches}))
