"""Print, as a file of JSON, what ms-swift's own templates make of rows with objects."""

import json
import os
import sys
from pathlib import Path

from swift import get_processor, get_template

made = []
for job in json.loads(Path(sys.argv[1]).read_text()):
    os.environ["QWENVL_BBOX_FORMAT"] = job["format"]
    processor = get_processor(job["model"], model_type=job["type"])
    template = get_template(processor, template_type=job["type"])
    template.set_mode("train")
    encoded = [template.encode(row) for row in job["rows"]]
    made.append([{"ids": each["input_ids"], "grids": each["image_grid_thw"].tolist()} for each in encoded])
Path(sys.argv[2]).write_text(json.dumps(made))
