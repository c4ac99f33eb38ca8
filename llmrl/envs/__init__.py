"""Tools and environments: what answers the model between its turns."""

from llmrl.envs.feedback import Feedback

__all__ = ["Feedback"]
