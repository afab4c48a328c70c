"""An input, a dialect, a task, a codec or a family is one module and one line. The examples are those of the manual."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import transformers

import mmprep
from mmprep.dataset.reader import open_folder
from mmprep.dataset.version import load_version, publish
from mmprep.models.registry import FAMILIES
from mmprep.tasks.registry import TASKS
from tests.support import checkpoints
from tests.support.building import run, run_json
from tests.support.media import scene
from tests.support.rows import chat, image_row, write_rows

PACKAGE = Path(mmprep.__file__).parent
MANUAL = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
MODULES = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE))


def with_example(folder, name):
    """Copy mmprep, add one of the manual's modules and its line, and return the environment that runs the copy."""
    shutil.copytree(PACKAGE, folder / "mmprep")
    path = next(path for path in MODULES if path.endswith(f"/{name}.py"))
    (folder / path).write_text(MODULES[path])
    line, registry = re.search(rf'Add `("{name}".*?)` to `(.*?)`', MANUAL).groups()
    listed = (folder / registry).read_text()
    (folder / registry).write_text(re.sub(r'(?m)^(?= +"\w+"(: "mmprep|,\n +"))', f"{line}\n", listed, count=1))
    return os.environ | {"PYTHONPATH": str(folder)}


def loaded(expression, out, environment):
    """Return the value of `expression` on the dataset, in a process that has the example."""
    script = f"import mmprep, torch; dataset = mmprep.PackedDataset({str(out)!r}); torch.save({expression}, 'value.pt')"
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=out.parent, check=True)
    return torch.load(out.parent / "value.pt")


def assert_refused_here(out, requirement):
    stated = json.loads((out / "dataset.json").read_text())
    assert stated["format_version"] == 3 and requirement in stated["requires"]
    with pytest.raises(mmprep.DatasetError, match="needs the {} '{}'".format(*requirement.split(":"))):
        mmprep.PackedDataset(out)


def test_an_input(build, tmp_path):
    expected = build([chat("2 + 2?", "4"), chat("A fox?", "Yes.")], out=tmp_path / "jsonl")
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.qa").write_text("2 + 2?\t4\nA fox?\tYes.\n")
    build.manifest = tmp_path / "rows"
    run(*build.command(), env=with_example(tmp_path / "copy", "qa"))
    dataset = mmprep.PackedDataset(build.out)  # An input leaves no trace, so any mmprep loads it.
    assert all(torch.equal(dataset[0][key], expected[0][key]) for key in ("input_ids", "labels"))


def test_a_dialect_reads_rows_that_an_earlier_build_rejected(build, tmp_path):
    expected = build([chat("Hi", "Hello"), chat("2 + 2?", "4")], out=tmp_path / "chat")
    assert build([chat("Hi", "Hello"), {"front": "2 + 2?", "back": "4"}]).samples.num_rows == 1
    run(*build.command(), env=with_example(tmp_path / "copy", "cards"))
    dataset = mmprep.PackedDataset(build.out)
    assert all(torch.equal(dataset.sample(1)[key], expected.sample(1)[key]) for key in ("input_ids", "labels"))


@pytest.mark.slow
def test_a_task(build, processor, tmp_path):
    texts, environment = ["One small step.", "Another."], with_example(tmp_path / "copy", "plain")
    write_rows(build.manifest, [*({"text": text} for text in texts), {"text": ["no", "text"]}])
    assert run_json(*build.command("--set", "task=plain"), env=environment)["rejects"] == {"bad_field": 1}
    batch = loaded("dict(dataset[0])", build.out, environment)
    first, second = (processor().tokenizer(text + "<|im_end|>").input_ids for text in texts)
    assert batch["input_ids"].tolist() == [first + second]
    assert batch["labels"].tolist() == [[-100, *first[1:], -100, *second[1:]]]
    assert "One⟦ small step.<|im_end|>⟧" in run("show", build.out, 0, env=environment).stdout
    assert_refused_here(build.out, "task:plain")


@pytest.mark.slow
def test_a_codec(build, mixed_rows, tmp_path):
    raw, environment = build(mixed_rows, out=tmp_path / "raw"), with_example(tmp_path / "copy", "deflate")
    raw_bytes = build.last.bytes
    assert run_json(*build.command("--set", "decode.store=deflate"), env=environment)["bytes"] < raw_bytes
    batch = loaded("dict(dataset[0])", build.out, environment)
    assert all(np.array_equal(batch[key], value) for key, value in raw[0].items())
    run("verify", build.out, env=environment)
    assert_refused_here(build.out, "codec:deflate")


def square_llava(folder):
    tokenizer = checkpoints.chatml_tokenizer("<image>")
    vision = {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14, "hidden_size": 16}
    config = transformers.LlavaConfig(
        vision_config=vision | {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1},
        text_config=checkpoints.tiny_text(tokenizer, model_type="llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = transformers.CLIPImageProcessor(size={"height": 56, "width": 56}, do_center_crop=False)
    template = checkpoints.TEMPLATES["qwen3_vl"].replace(
        '"<|vision_start|><|" ~ part.type ~ "_pad|><|vision_end|>"', '"<image>"'
    )
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    checkpoints.save(folder, transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options), config)
    return folder


@pytest.mark.slow
def test_a_family_from_another_package(build, tmp_path):
    (about := tmp_path / "site/square_family-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: square-family\nVersion: 1\n")
    groups = tomllib.loads(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])["project"]["entry-points"]
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map("=".join, points.items()))]
    (about / "entry_points.txt").write_text("\n".join(lines))
    (tmp_path / "site/square_family.py").write_text(MODULES["square_family.py"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(PACKAGE.parent)])}

    scene(120, 80).save(tmp_path / "a.png")
    write_rows(build.manifest, [image_row("a.png"), chat("a", "b")])
    command = build.command(model=square_llava(tmp_path / "model"))
    run(*command, env=environment)
    checked = run_json("verify", build.out, "--reference", 2, env=environment)
    assert [finding["verdict"] for finding in checked["reference"]] == ["same", "same"]
    assert_refused_here(build.out, "family:square")


@pytest.mark.slow
def test_what_a_reader_does_not_know_is_refused_by_every_command(build):
    build([chat("a", "b")])
    folder = open_folder(build.out)
    version = load_version(folder)
    assert (version.format_version, version.requires) == (3, ["task:sft", "family:qwen3_vl"])
    publish(folder, msgspec.structs.replace(version, requires=["task:sft", "index:blocks"]))
    for command in (["info", build.out], ["verify", build.out], ["gc", build.out], build.command()):
        assert "needs the index 'blocks', which this mmprep does not know" in run(*command, code=1).stderr

    layout = msgspec.structs.replace(version.layout, family=version.layout.family | {"flips": True})
    publish(folder, msgspec.structs.replace(version, layout=layout))
    with pytest.raises(mmprep.DatasetError, match="unknown field `flips`"):
        mmprep.PackedDataset(build.out)


def lines_that_ask(source, names, classes):
    """Return the lines that compare with one of `names`, look one up, or test for one of `classes`."""

    def asks(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            return not classes.isdisjoint(re.findall(r"\w+", ast.unparse(node.args[1])))
        if isinstance(node, ast.Subscript):
            return ast.unparse(node.value) in ("TASKS", "FAMILIES") and isinstance(node.slice, ast.Constant)
        if not isinstance(node, ast.Compare | ast.MatchValue):
            return False
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else [node.value]
        values = [each for operand in operands for each in getattr(operand, "elts", [operand])]
        return any(isinstance(value, ast.Constant) and value.value in names for value in values)

    return [node.lineno for node in ast.walk(ast.parse(source)) if asks(node)]


@pytest.mark.parametrize(("home", "registry"), [("tasks", TASKS), ("models", FAMILIES)])
def test_no_module_elsewhere_asks_which_one_it_holds(home, registry):
    names = list(registry)
    classes = {getattr(each, "__name__", type(each).__name__) for each in registry.values()}
    control = f"x == {names[0]!r}\nx in ('a', {names[1]!r})\nisinstance(x, {min(classes)})\nx == 'a'"
    assert sorted(lines_that_ask(control, names, classes)) == [1, 2, 3]
    others = [path for path in PACKAGE.rglob("*.py") if home not in path.relative_to(PACKAGE).parts]
    found = {str(path): lines_that_ask(path.read_text(encoding="utf-8"), names, classes) for path in others}
    assert {path: lines for path, lines in found.items() if lines} == {}
    assert not re.search(r"info\.(task|family) *(==|!=|in )", (PACKAGE / "inspect/page.html").read_text())
