import numpy as np
import pytest
import torch

from llmrl.classic import MDP, make_env


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def endless_reward():
    """One state that pays 1 for ever, with a time limit of 5. At gamma 0.9 it is worth 10; five steps earn 4.1."""
    return make_env(MDP.from_arrays(np.ones((1, 2, 1)), np.ones((1, 2))), max_episode_steps=5)


@pytest.fixture
def small_mdp():
    """Three states and a terminal one, with random transitions and rewards."""
    rng = np.random.default_rng(0)
    return MDP.from_arrays(rng.dirichlet(np.ones(4), (4, 2)), rng.uniform(-1, 2, (4, 2)), terminal=[3])
