"""Openings of a film review, for a model to continue."""

from itertools import product

_SUBJECTS = "movie film story plot acting script ending cast music dialogue sequel director comedy drama show book"
_FRAMES = (
    "The {} was",
    "This {} is",
    "I thought the {}",
    "Honestly, the {}",
    "In the end, the {}",
    "What can I say about the {}?",
    "My friends said the {}",
    "At first the {} seemed",
    "Critics called the {}",
    "After two hours, the {}",
    "As for the {}, it",
    "I did not expect the {} to",
    "Everyone knows that the {}",
    "To be fair, the {}",
    "Last night's {}",
    "Looking back, the {}",
)


def openings():
    return [{"prompt": frame.format(subject)} for frame, subject in product(_FRAMES, _SUBJECTS.split())]
