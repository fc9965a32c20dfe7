import os
import shutil
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support import mock_cuda, s3
from torchtitan.utils.log import log_to_file, logger
from torchtitan.utils.remote.url import TIMEOUT_VARIABLE

# Set before torch loads. Threads that spin for a core would slow down the other worker and the ranks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
s3.isolate_environment()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")
    parser.addoption("--one-rank", action="store_true", help="skip the tests that start several ranks")


def pytest_configure(config):
    if config.getoption("--one-rank"):
        from tests.support import jobs

        jobs.max_ranks = 1


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("not_on_mock")) and mock_cuda.is_installed():
        pytest.skip(f"the mock CUDA device cannot show this: {mark.args[0]}")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    from tests.support.jobs import Jobs  # imports torch, which many tests do without

    return Jobs(tmp_path_factory)


@pytest.fixture(scope="session")
def cpu_jobs(tmp_path_factory):
    """Jobs on the CPU, even where there is a GPU."""
    from tests.support.jobs import Jobs

    return Jobs(tmp_path_factory, {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture(scope="session")
def cuda_jobs(tmp_path_factory):
    """Jobs on a GPU if there is one, and otherwise on the mock CUDA device."""
    import torch

    from tests.support.jobs import Jobs, require_mock

    if not torch.cuda.is_available():
        require_mock()
    return Jobs(tmp_path_factory, on_mock=not torch.cuda.is_available())


@pytest.fixture(autouse=True)
def fresh_logger():
    """A command that an earlier test called in this process may have left the log going to the console."""
    logger.handlers.clear()
    logger.propagate = True


@pytest.fixture
def logged(tmp_path_factory):
    """A function that returns what the product has logged in this test."""
    path = tmp_path_factory.mktemp("log") / "log.txt"
    with log_to_file(path):
        yield path.read_text


@pytest.fixture(autouse=True)
def default_storage_timeout():
    """A config or a test may set the timeout for this whole process."""
    yield
    os.environ.pop(TIMEOUT_VARIABLE, None)


@pytest.fixture(scope="session")
def moto_endpoint():
    with s3.moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweed_endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH, as from conda-forge's seaweedfs package")
    with s3.seaweed_server(tmp_path_factory.mktemp("weed")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def s3_endpoint(request):
    """moto, unless the test is marked with `s3.on_both_servers`."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'moto')}_endpoint")


@pytest.fixture
def bucket(s3_endpoint):
    """The `Url` of an empty bucket, which this process and the ranks and commands that it starts can reach."""
    with s3.using(s3_endpoint):
        yield s3.make_bucket(s3_endpoint, f"bucket-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def proxy(bucket, s3_endpoint):
    """A `Proxy` through which all requests for `bucket` go."""
    with s3.Proxy(s3_endpoint) as server, s3.using(server.endpoint):
        yield server
