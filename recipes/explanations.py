"""Questions that have no answer to check against, for a judge to score."""

from itertools import product

_TOPICS = (
    "gravity, rainbows, vaccines, inflation, tides, photosynthesis, earthquakes, magnets, elections, the internet, "
    "evolution, batteries, the seasons, volcanoes, sleep, interest rates, echoes, clouds, passwords, recycling"
)
_READERS = ("a child of six", "a teenager", "a busy manager", "a first-year student", "someone learning English")


def questions():
    return [
        {"prompt": f"Explain {topic} to {reader}, in two sentences.", "reader": reader}
        for topic, reader in product(_TOPICS.split(", "), _READERS)
    ]
