"""A text game in two turns. Knock, hear which door hides the tiger, and open the other.

A policy that ignores what it hears opens the right door half of the time at best.
"""

import random
import re

from llmrl import Feedback

_DOORS = ("red", "blue")
_ANIMALS = ("tiger", "lion", "wolf", "bear", "snake", "dragon")


class Doors:
    def reset(self, seed):
        draw = random.Random(seed)
        self._deadly, self._safe = draw.sample(_DOORS, 2)
        self._animal = draw.choice(_ANIMALS)
        self._heard = self.escaped = False
        return "There is a red door and a blue door. Say knock."

    def on_reply(self, text):
        words = re.findall(r"[a-z]+", text.lower())
        if not self._heard:
            self._heard = True
            clue = f"A {self._animal} is behind the {self._deadly} door. Which door do you open?"
            return Feedback(clue, reward=0.2 * ("knock" in words))
        self.escaped = {word for word in words if word in _DOORS} == {self._safe}
        return Feedback(done=True)


def escaped(environments):
    return [environment.escaped for environment in environments]
