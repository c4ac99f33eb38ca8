"""The features of pictures under one frozen tower. A policy shares them with its sampler, reference and critic."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

from llmrl.errors import UsageError
from llmrl.models.probe import Traits
from llmrl.models.vision.probe import examine
from llmrl.models.vision.processor import Processor
from llmrl.models.vision.tower import encode
from llmrl.pictures import Features, Shown

# For pictures that come again, in another row, epoch or evaluation. Episodes hold the features of their own.
_CACHE_BYTES = 2**27
NOT_FOR_CRITIC_MODEL = "critic_model cannot read pictures. Leave it out, and the critic starts from the policy."
NOT_WHEN_SHARDED = (
    "Under FSDP2 only the sampler reads pictures, so they cannot go to teacher_model or into an episode from given "
    "text. Launch with recipes/accelerate/ddp.yaml."
)


def plain_path_refusal(traits: Traits) -> UsageError:
    return UsageError(f"Pictures need the packed path, and this model takes the plain one: {traits.plain_reason}.")


class Sight:
    def __init__(self, processor: Processor, *, is_policy: bool) -> None:
        self._processor, self._is_policy = processor, is_policy
        self.forget()

    def forget(self) -> None:
        """The tower's weights may have changed."""
        self._examined: tuple[str, frozenset[int]] | None = None
        self.forget_features()

    def forget_features(self) -> None:
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._bytes = 0

    def sampled_features(self, shown: Shown) -> Features:
        """For a sharded model, whose tower could run only if all ranks ran it in step."""
        if shown.picture.features is None or not self._is_policy:
            raise UsageError(NOT_WHEN_SHARDED)
        return shown.picture.features

    def features(self, model: Any, traits: Traits, shown: Shown) -> Features:
        """`model` is any whole copy of the one that this belongs to."""
        self._processor.require_vision()
        if traits.plain_reason:
            raise plain_path_refusal(traits)
        tower, two_way_layers = self._examined = self._examined or examine(model, traits, self._processor)
        picture = shown.picture
        features = picture.features
        if features is None or features.tower != tower:
            features = self._recent.get(picture.digest)
        if features is None:
            features = encode(model, self._processor, picture.image())
            self._remember(picture.digest, features := replace(features, tower=tower, two_way_layers=two_way_layers))
        if (count := features.embeddings.shape[1]) != len(shown.places):
            raise UsageError(
                f"{self._processor.model_name} takes {count} tokens for a picture that has {len(shown.places)} in the "
                "prompt. Every model that reads a prompt needs the same processor settings."
            )
        return features

    def _remember(self, digest: str, features: Features) -> None:
        while self._recent and self._bytes + features.embeddings.nbytes > _CACHE_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1].embeddings.nbytes
        self._recent[digest] = features
        self._bytes += features.embeddings.nbytes
