import os
import shutil
import sys

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Importing bitsandbytes would otherwise ask the hub for a kernel, on some CPUs.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
# Tiny models gain nothing from threads, and tests that start processes would oversubscribe the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Without a GPU, Triton's interpreter runs the kernels.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def portable_device(request, monkeypatch):
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    elif not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.tiny import make_model, save

    return save(make_model(), tmp_path_factory.mktemp("model"))


@pytest.fixture
def one_sharded_rank(monkeypatch):
    """Real FSDP2, over a group of one."""
    import torch
    import torch.distributed as dist

    from llmrl.distributed.ranks import Ranks

    ranks = Ranks(0, 1, torch.device("cpu"), shards=True)
    monkeypatch.setattr(Ranks, "join", lambda: ranks)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield ranks
    dist.destroy_process_group()
