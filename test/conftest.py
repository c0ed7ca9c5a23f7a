import multiprocessing
import os
import platform
import re
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
if platform.machine() == "x86_64":  # So that the default precision is fp32 on every CPU.
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
if platform.system() == "Linux":  # Workers then start with torch loaded. The examples still spawn.
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["torchrl_actprm.trainers", "pytest"])

import pytest
import torch
from hypothesis import HealthCheck, settings

import games
import tiny
from torchrl_actprm.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """List the skipped tests in the file SKIPPED_TESTS. CI runs them once it has the extras."""
    if path := os.environ.get("SKIPPED_TESTS"):
        skipped = terminalreporter.stats.get("skipped", ())
        names = {re.sub(r"@\w+$", "", each.nodeid) for each in skipped}  # Less xdist's group.
        Path(path).write_text("".join(f"{name}\n" for name in sorted(names)))


@pytest.fixture(autouse=True)
def _one_thread():
    """The models are too small to gain from more, and TorchRL's collectors raise the number."""
    torch.set_num_threads(1)


@pytest.fixture
def lm():
    return tiny.language_model()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model("llama").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ALFWORLD_DATA", str(tmp_path_factory.mktemp("no_games")))
        yield


@pytest.fixture(scope="session")
def alfworld_folder(tmp_path_factory):
    pytest.importorskip("alfworld")
    folder = tmp_path_factory.mktemp("alfworld")
    for split in ("train", "valid_seen", "valid_unseen"):
        games.alfworld_game(folder, split, 1)
        games.alfworld_game(folder, split, 2, two=True, old=True)
        games.alfworld_game(folder, split, 3, solvable=False)
    return folder


@pytest.fixture
def actprm(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")

    def call(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        out, call.err = capfd.readouterr()
        assert ended.value.code == status, call.err
        return call.err if status else out

    return call
