"""Calls transformers' `TrainerCallback`s, on every rank."""

from collections.abc import Sequence
from typing import Any

from transformers import TrainerControl


class _Arguments:
    """The config, with what stock callbacks such as EarlyStoppingCallback look for in `TrainingArguments`."""

    metric_for_best_model, greater_is_better, eval_strategy = "eval_reward", True, "steps"
    load_best_model_at_end = False

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], trainer: Any) -> None:
        self._trainer = trainer
        self._callbacks: list[Any] = []
        self.control = TrainerControl()
        self.running = False
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        self._callbacks.append(callback() if isinstance(callback, type) else callback)

    def call(self, event: str, **arguments: Any) -> None:
        trainer = self._trainer
        for callback in self._callbacks:
            returned = getattr(callback, event)(
                _Arguments(trainer.args),
                trainer.state,
                self.control,
                model=trainer.model,
                processing_class=trainer.processing_class,
                optimizer=trainer.learner.optimizer,
                lr_scheduler=trainer.learner.scheduler,
                **arguments,
            )
            self.control = returned or self.control

    def take(self, request: str) -> bool:
        """Whether any rank's callbacks asked for this, such as "should_save". Asking counts once."""
        asked = getattr(self.control, request)
        setattr(self.control, request, False)
        return any(self._trainer.ranks.gather(lambda: asked))
