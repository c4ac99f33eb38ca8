"""A rollout whose environment takes 0 to 2 s a turn, against its slowest episode and against lockstep."""

import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from llmrl import Feedback
from tests.tiny import make_trainer

TURNS, delays, draw = 6, [], random.Random(0)


class Slow:
    def reset(self):
        self._delays = [draw.uniform(0, 2) for _ in range(TURNS)]
        delays.append(list(self._delays))
        return "Go."

    def on_reply(self, text):
        time.sleep(self._delays.pop(0))
        return Feedback("Again.", reward=len(text), done=not self._delays)


with tempfile.TemporaryDirectory() as folder:
    sizes = {"prompts_per_step": 2, "num_generations": 4, "max_completion_length": 200, "max_turn_length": 8}
    metrics = make_trainer(folder, rewards=None, rows=None, environment_factory=Slow, **sizes).train().metrics
print(
    f"The rollout took {metrics['time/rollout']:.1f} s. Its slowest episode waited {max(map(sum, delays)):.1f} s, "
    f"and each turn's slowest add up to {sum(map(max, zip(*delays))):.1f} s."
)
