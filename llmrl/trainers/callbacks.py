"""Calls transformers' `TrainerCallback`s, on every rank, and keeps the `TrainerState` that they read."""

from collections.abc import Sequence
from typing import Any

from transformers import TrainerControl, TrainerState

from llmrl.session import Session


class _Arguments:
    """The config, with what stock callbacks such as EarlyStoppingCallback look for in `TrainingArguments`."""

    metric_for_best_model, greater_is_better, eval_strategy = "eval_reward", True, "steps"
    load_best_model_at_end = False

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], config: Any, state: TrainerState, session: Session) -> None:
        self._arguments, self._state, self._session = _Arguments(config), state, session
        self._callbacks: list[Any] = []
        self._control = TrainerControl()
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        self._callbacks.append(callback() if isinstance(callback, type) else callback)

    def call(self, event: str, **arguments: Any) -> None:
        session = self._session
        for callback in self._callbacks:
            returned = getattr(callback, event)(
                self._arguments,
                self._state,
                self._control,
                model=session.model,
                processing_class=session.processing_class,
                optimizer=session.optimizer.adamw,
                lr_scheduler=session.optimizer.scheduler,
                **arguments,
            )
            self._control = returned or self._control

    def begin_training(self, step: int, best_reward: float | None) -> None:
        self._state.global_step, self._state.best_metric, self._state.log_history = step, best_reward, []
        self.call("on_train_begin")

    def end_step(self, metrics: dict[str, Any], epoch: float) -> None:
        self._state.global_step, self._state.epoch = metrics["step"], epoch
        self._state.log_history.append(metrics)
        self.call("on_step_end")
        self.call("on_log", logs=metrics)

    def end_evaluation(self, metrics: dict[str, Any], best_reward: float | None) -> None:
        self._state.log_history.append(metrics)
        self.call("on_evaluate", metrics=metrics)
        self._state.best_metric = best_reward

    def take(self, request: str) -> bool:
        """Whether any rank's callbacks asked for this, such as "should_save". Asking counts once."""
        asked = getattr(self._control, request)
        setattr(self._control, request, False)
        return any(self._session.ranks.gather(lambda: asked))
