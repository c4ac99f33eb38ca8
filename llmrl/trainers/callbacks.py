"""Calls transformers' `TrainerCallback`s, on every rank, and keeps the `TrainerState` that they read."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from llmrl.distributed.ranks import Ranks
from llmrl.errors import UsageError
from llmrl.learner.optimizer import Optimizer

logger = logging.getLogger("llmrl")

_NEVER_CALLED = ("on_substep_end", "on_prediction_step", "on_predict", "on_push_begin")


class _Arguments:
    """The config, with what stock callbacks such as EarlyStoppingCallback look for in `TrainingArguments`."""

    metric_for_best_model, greater_is_better, eval_strategy = "eval_reward", True, "steps"
    load_best_model_at_end = False

    def __init__(self, config: Any, given: Any) -> None:
        self._config, self._given = config, given

    def __getattr__(self, name: str) -> Any:
        """A callback from a TRL script may read options that only TRL's config has."""
        return getattr(self._config if hasattr(self._config, name) else self._given, name)


class Callbacks:
    def __init__(
        self,
        callbacks: Sequence[Any],
        config: Any,
        given_config: Any,
        state: TrainerState,
        model: Any,
        tokenizer: Any,
        optimizer: Optimizer,
        ranks: Ranks,
    ) -> None:
        self._arguments, self._state, self._ranks = _Arguments(config, given_config), state, ranks
        self._given = {"model": model, "processing_class": tokenizer}
        self._given |= {"optimizer": optimizer.adamw, "lr_scheduler": optimizer.scheduler}
        optimizer.adamw.register_step_pre_hook(lambda *_: self.call("on_pre_optimizer_step"))
        optimizer.adamw.register_step_post_hook(lambda *_: self.call("on_optimizer_step"))
        self._callbacks: list[Any] = []
        self._control = TrainerControl()
        self._is_in_epoch = False
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        for event in _NEVER_CALLED:
            if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event)):
                logger.warning("%s.%s is not supported, and will never be called.", type(callback).__name__, event)
        self._callbacks.append(callback)

    def call(self, event: str, **arguments: Any) -> None:
        """A callback that raises on one rank stops them all."""
        arguments |= self._given

        def call_each() -> None:
            for hook in filter(None, (getattr(callback, event, None) for callback in self._callbacks)):
                self._control = hook(self._arguments, self._state, self._control, **arguments) or self._control
            if self._control.should_epoch_stop:
                raise UsageError("A callback set should_epoch_stop, which is not supported. Set should_training_stop.")

        self._ranks.gather(call_each)

    def begin_training(self, step: int, epoch: float, best_reward: float | None) -> None:
        state, self._control, self._is_in_epoch = self._state, TrainerControl(), False
        state.global_step, state.epoch, state.best_metric, state.log_history = step, epoch, best_reward, []
        self.call("on_train_begin")

    def begin_step(self) -> None:
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.call("on_epoch_begin")
        self.call("on_step_begin")

    def end_step(self, metrics: dict[str, Any], epoch: float) -> None:
        ends_epoch = int(epoch) > int(self._state.epoch)
        self._state.global_step, self._state.epoch = metrics["step"], epoch
        self._state.log_history.append(metrics)
        self.call("on_step_end")
        self.call("on_log", logs=metrics)
        if ends_epoch:
            self.end_epoch()

    def end_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            self.call("on_epoch_end")

    def end_evaluation(self, metrics: dict[str, Any], best_reward: float | None) -> None:
        self._state.log_history.append(metrics)
        self.call("on_evaluate", metrics=metrics)
        self._state.best_metric = best_reward

    def asks(self, request: str) -> bool:
        """Whether any rank's callbacks asked for this, such as "should_save"."""
        return any(self._ranks.gather(lambda: getattr(self._control, request)))

    def take(self, request: str) -> bool:
        """As `asks`, but asking counts once."""
        asked = self.asks(request)
        setattr(self._control, request, False)
        return asked
