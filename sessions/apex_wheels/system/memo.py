"""One look-up for each upstream, however many cells ask."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from apex_wheels.system.errors import ApexWheelsError

T = TypeVar("T")


class Memo:
    """Remembers answers and failures, so that a moving upstream looks still and a dead one is waited for once."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, look_up: Callable[[], T]) -> T:
        if key not in self._answers:
            try:
                self._answers[key] = look_up()
            except ApexWheelsError as error:
                self._answers[key] = error
        answer = self._answers[key]
        if isinstance(answer, ApexWheelsError):
            raise answer.with_traceback(None)
        return cast(T, answer)

    def forget(self, key: Hashable) -> None:
        self._answers.pop(key, None)

    def clear(self) -> None:
        self._answers.clear()
