"""A sequence classifier as a reward."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from llmrl.chat import ChatFormat
from llmrl.chat.reasoning import with_opening_tags
from llmrl.config.training import Precision
from llmrl.errors import UsageError
from llmrl.models.hardware import compute_dtype, default_device
from llmrl.models.loading import ModelSource
from llmrl.models.probe import context_length
from llmrl.models.witness import fingerprint
from llmrl.packing import Packer
from llmrl.rewards.classifiers import fastest_classifier, is_decoder
from llmrl.types import Prompt, Tokens, text_of


def _joined(prompt: Any, completion: Any) -> Prompt:
    if not isinstance(prompt, str):  # The classifier reads the text alone.
        prompt = [{**turn, "content": text_of(turn["content"])} if "content" in turn else turn for turn in prompt]
    if isinstance(prompt, str) or prompt[-1]["role"] != "assistant":
        return prompt + completion
    continued = {**completion[0], "content": prompt[-1]["content"] + completion[0]["content"]}
    return [*prompt[:-1], continued, *completion[1:]]


class RewardModel:
    """Scores prompt and completion together, with the classifier's own tokenizer and chat template.

    `label`, a name or an index, picks the output where there are several. `output` is the raw logit or its
    probability, which is the default with several labels. `append_eos` adds EOS to plain text, as TRL's
    RewardTrainer does; by default only decoders get one.
    """

    def __init__(
        self,
        model: Any,
        processing_class: Any = None,
        *,
        label: str | int | None = None,
        output: Literal["logit", "probability"] | None = None,
        append_eos: bool | None = None,
        precision: Precision = "auto",
        max_tokens_per_batch: int = 4096,
        model_init_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._source = ModelSource(model, model_init_kwargs)
        self.__name__ = Path(self._source.name).name or "reward_model"
        self._chat = ChatFormat(self._source.tokenizer(processing_class))
        device = default_device()
        self._max_tokens = max_tokens_per_batch
        self.model = self._source.load_classifier(compute_dtype(precision, device), device).eval()
        self._label = self._label_index(label)
        if output not in (None, "logit", "probability"):
            raise UsageError(f"A reward model's output is 'logit' or 'probability', not {output!r}.")
        self._as_probability = output == "probability" if output else self.model.config.num_labels > 1
        self._is_decoder, self._classifier = is_decoder(self.model), fastest_classifier(self.model)
        self._append_eos = self._is_decoder if append_eos is None else append_eos

    def _label_index(self, label: str | int | None) -> int:
        names = self.model.config.id2label
        if label is None and len(names) == 1:
            return 0
        for index, name in names.items():
            if label == index or str(label).casefold() == name.casefold():
                return index
        raise UsageError(
            f"The reward model {self.__name__} has the labels {', '.join(names.values())}. Choose one with "
            f"RewardModel(..., label=...), or in YAML with {{name: ..., args: {{label: ...}}}}."
        )

    def identity_for_resume(self) -> dict[str, Any]:
        """What decides its scores."""
        weights = fingerprint(self.model.parameters())
        return {"model": weights, "label": self._label, "output": self._as_probability, "append_eos": self._append_eos}

    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[Any], rendered_prompts: Sequence[str] | None = None
    ) -> list[float]:
        if rendered_prompts is not None:
            completions = list(map(with_opening_tags, prompts, completions, rendered_prompts))
        sequences = [self._encode(_joined(prompt, completion)) for prompt, completion in zip(prompts, completions)]
        scores = torch.empty(len(sequences))
        for part in Packer(self._classifier.shape, self._max_tokens).split_sequences(sequences):
            logits = self._classifier.logits([sequences[index] for index in part]).float().cpu()
            if self._as_probability:
                exclusive = logits.shape[1] > 1 and self.model.config.problem_type != "multi_label_classification"
                logits = logits.softmax(-1) if exclusive else logits.sigmoid()
            scores[part] = logits[:, self._label]
        return scores.tolist()

    def _encode(self, whole: Prompt) -> Tokens:
        tokenizer = self._chat.tokenizer
        templated = not isinstance(whole, str) and bool(tokenizer.chat_template)
        if isinstance(whole, str) or templated:
            text = self._chat.render(whole, add_generation_prompt=False)
        else:
            text = "\n".join(turn["content"] for turn in whole if turn["role"] != "system")
        if not templated and self._append_eos and not text.endswith(tokenizer.eos_token or ""):
            text += tokenizer.eos_token
        has_specials = templated or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        ids = tuple(tokenizer(text, add_special_tokens=not has_specials, verbose=False)["input_ids"])
        if len(ids) > self._context:
            raise UsageError(
                f"A prompt and reply of {len(ids)} tokens pass the reward model's context of {self._context}; "
                "lower max_completion_length"
            )
        return ids

    @cached_property
    def _context(self) -> float:
        # Encoders such as RoBERTa reserve some positions, which only their tokenizers know.
        usable = float("inf") if self._is_decoder else self._chat.tokenizer.model_max_length
        return min(context_length(self.model.config) or float("inf"), usable)
