import json


def chat(*texts, **fields):
    """A row whose turns alternate, from the user's."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": turns, **fields}


def image_row(path, **fields):
    return chat("<image>What is this?", "A picture.", images=[str(path)], **fields)


def video_row(entry, **fields):
    return chat(
        "<video>What happens?",
        "Things move.",
        videos=[entry if isinstance(entry, dict | list) else str(entry)],
        **fields,
    )


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def reasons(dataset):
    return dict(zip(dataset.rejects["line"].to_pylist(), dataset.rejects["reason"].to_pylist(), strict=True))


def warning_codes(dataset, sample):
    return {warning.partition(":")[0] for warning in dataset.samples["warnings"][sample].as_py()}
