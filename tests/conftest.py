import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
os.environ |= {"SVT_LOG": "0", "RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def _own_user_cache(tmp_path_factory):
    """Tests share one cache, so that each tokenizer is exported once. Only downloads stay in the user's."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(users / "huggingface"))
    os.environ.setdefault("PIP_CACHE_DIR", str(users / "pip"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a function from a family's name to its checkpoint. Any other name is returned as it is."""
    import transformers

    from tests.support.checkpoints import MAKERS, SMOLVLM

    @cache
    def find(name):
        if name not in MAKERS:
            return SMOLVLM if name == "smolvlm" else str(name)
        if name not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} lacks {name}")
        MAKERS[name](name, folder := tmp_path_factory.mktemp(name))
        return str(folder)

    return find


@pytest.fixture(scope="session")
def processor(checkpoint):
    from transformers import AutoProcessor

    return cache(lambda name="qwen3_vl": AutoProcessor.from_pretrained(checkpoint(name)))


@pytest.fixture(scope="session")
def model(checkpoint):
    import transformers

    from tests.support.checkpoints import tiny_smolvlm

    def load(name="qwen3_vl"):
        if name == "smolvlm":
            return tiny_smolvlm().eval()
        config = transformers.AutoConfig.from_pretrained(checkpoint(name))
        return getattr(transformers, config.architectures[0]).from_pretrained(checkpoint(name)).eval()

    return load


@pytest.fixture(scope="session")
def make_builder(checkpoint, tmp_path_factory):
    from mmprep.executors.local import LocalExecutor
    from tests.support.building import Builder, KeptWorkers

    executor = KeptWorkers(2)
    yield lambda folder=None: Builder(folder or tmp_path_factory.mktemp("build"), checkpoint, executor)
    LocalExecutor.close(executor)


@pytest.fixture
def build(make_builder, tmp_path):
    return make_builder(tmp_path)


@pytest.fixture(scope="session")
def mixed_rows(tmp_path_factory):
    """Text, images and videos, alone and together."""
    from tests.support.media import scene, write_video
    from tests.support.rows import chat

    folder = tmp_path_factory.mktemp("mixed")
    scene(300, 168, 1).save(wide := str(folder / "wide.jpg"), quality=90)
    scene(130, 333, 2).save(tall := str(folder / "tall.png"))
    short = str(write_video(folder / "short.mp4", 37, (160, 96), fps=12))
    slow = str(write_video(folder / "slow.mp4", 70, (64, 112), fps="30000/1001", seed=3))
    return [
        chat("What is 2 + 2?", "4", "And 3 + 3?", "It's 6.", id="sums"),
        chat("<image>\nWhat is this?", "A wide picture.", images=[wide], score=0.5),
        chat("Compare <image> with <image>.", "They differ.", "Which is taller?", "The second.", images=[wide, tall]),
        chat("Look:<video>What happens?", "Bars count up.", videos=[short]),
        chat("<video><image>", "Both.", "And <video>?", "Slower.", videos=[short, slow], images=[tall]),
    ]


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("MMPREP_CORPUS"):
        pytest.skip("MMPREP_CORPUS does not name the folder of real files")
    return Path(os.environ["MMPREP_CORPUS"])
