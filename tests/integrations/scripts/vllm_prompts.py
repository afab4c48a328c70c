"""vLLM's own loader and processor expand each request of a JSON file. The ids are written to a second file."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from vllm.config import ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO


def served_ids(request):
    flags = request["flags"]
    config = ModelConfig(request["model"], mm_processor_kwargs=flags.get("--mm-processor-kwargs"), max_model_len=4096)
    processor = MULTIMODAL_REGISTRY.create_processor(config)
    loader = VideoMediaIO(ImageMediaIO(), **flags.get("--media-io-kwargs", {}).get("video", {}))
    results = []
    for prompt in request["prompts"]:
        media = {}
        if "image" in prompt:
            media["image"] = [Image.open(prompt["image"])]
        if "video" in prompt:
            media["video"] = [loader.load_bytes(Path(prompt["video"]).read_bytes()).media]
        if "frames" in prompt:
            media["video"] = [(np.load(prompt["frames"]), prompt["metadata"])]
        found = processor(
            prompt["ids"], processor.info.parse_mm_data(media), hf_processor_mm_kwargs=prompt["arguments"]
        )
        results.append(found["prompt_token_ids"])
    return results


if __name__ == "__main__":
    requests, results = map(Path, sys.argv[1:])
    results.write_text(json.dumps([served_ids(each) for each in json.loads(requests.read_text())]))
