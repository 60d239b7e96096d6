"""Ends a reply before its first stop string. transformers leaves the string in, and in a batch does not stop."""

from collections.abc import Callable
from typing import Any


def cut(text: str, stops: list[str]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)]


class Stopper:
    """Stands between a stream's detokenizer and its queue, and holds back the text that may begin a stop string."""

    def __init__(self, queue: Any, streamer: Any, stops: list[str], on_stop: Callable[[], None]) -> None:
        self.streamer, self.stops, self.on_stop = streamer, stops, on_stop
        self.held, self.is_over, self.ids = "", False, list[int]()
        self._put, self._put_token = queue.put_nowait, streamer.put_token
        queue.put_nowait, streamer.put_token = self.put, self.put_token

    def put_token(self, token: int) -> None:
        if not self.is_over:
            self.ids.append(token)
            self._put_token(token)

    def _release(self, length: int) -> None:
        text, self.held = self.held[:length], self.held[length:]
        if text:
            self._put(text)

    def put(self, item: object) -> None:
        if self.is_over:
            return
        if type(item) is not str:  # reasoning, a tool call, an error or the end
            self._release(len(self.held))
            self._put(item)
            return
        self.held += item
        if (length := len(cut(self.held, self.stops))) < len(self.held):
            self._release(length)
            self._put(None)
            self.is_over = True
            self.streamer.cancel()
            self.on_stop()
            return
        starts = (i for i in range(len(self.held)) if any(stop.startswith(self.held[i:]) for stop in self.stops))
        self._release(next(starts, len(self.held)))
