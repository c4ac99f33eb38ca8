"""How a side of a benchmark times itself and reports its result."""

import json
import resource
import sys
import time
from itertools import pairwise


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Make one before importing torch. Each side adds its sampled tokens to `tokens`, and marks each step's end."""

    def __init__(self):
        self._created = time.perf_counter()
        self._marks = []
        self.tokens = 0

    def mark(self):
        self._marks.append((time.perf_counter(), self.tokens, peak_bytes()))

    def callback(self):
        from transformers import TrainerCallback

        meter = self

        class Mark(TrainerCallback):
            def mark(self, *args, **kwargs):
                meter.mark()

            on_train_begin = on_step_end = mark

        return Mark()

    def result(self):
        """Of the steps so far, but for the first where there are several."""
        steps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(self._marks)]
        timed = steps[1:] or steps
        seconds, tokens = map(sum, zip(*timed))
        return {
            "ms_per_token": 1000 * seconds / tokens,
            "step_seconds": seconds / len(timed),
            "step_tokens": tokens / len(timed),
            "warm_up_step_seconds": steps[0][0],
            "start_up_seconds": self._marks[0][0] - self._created,
            "peak_gb": self._marks[-1][2] / 1e9,
        }


def report(result):
    print(json.dumps(result))
