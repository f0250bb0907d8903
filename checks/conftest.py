import pytest
from driver import BINARY, SHARED, TINY_MODELS
from guides import follow
from huggingface_hub import hf_hub_download
from transformers.utils import logging

logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the checks that train for minutes")


def pytest_sessionstart():
    if not BINARY.is_file():
        pytest.exit(f"{BINARY} does not exist: run `cargo build --release`, or set COHORT_BIN", returncode=2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("trains for minutes: pass --long")


@pytest.fixture(scope="session")
def smollm2():
    """Its hub id, once it is known to be within reach."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public data sets: set COHORT_SHARED")
    return SHARED / "data"


@pytest.fixture(scope="session")
def first_run(smollm2, tmp_path_factory):
    """The folder in which the first guide was followed, and what it printed. Its second run is shortened."""
    folder = tmp_path_factory.mktemp("first-run")
    second = "output=runs/second"
    edits = {second: f"{second} model={TINY_MODELS / 'qwen2'} eval.limit=2"}
    return folder, follow("first-run", folder, edits=edits)
