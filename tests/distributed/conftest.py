import sys

import pytest
import torch
import torch.distributed as dist

from llmrl.distributed.ranks import Ranks


@pytest.fixture
def one_sharded_rank(monkeypatch):
    """Real FSDP2, over a group of one."""
    ranks = Ranks(0, 1, torch.device("cpu"), shards=True)
    monkeypatch.setattr(Ranks, "join", lambda: ranks)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield ranks
    dist.destroy_process_group()
