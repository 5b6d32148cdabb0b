"""Text from a causal language model."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import overload

from ._library import ALL_RANKS, Handle, TextCallback, call, to_json
from .program import AnyPath

Stream = Callable[[int, str], object]
"""Gets the number of a prompt and the next piece of its text, on another thread."""


class Generator:
    """`model` is a Hugging Face folder or a job file. Keyword arguments are the job file's keys."""

    def __init__(self, model: AnyPath, /, **keys: object) -> None:
        settings = [key.encode() + b"=" + to_json(value) for key, value in keys.items()]
        self._handle = Handle()
        listed = (ctypes.c_char_p * len(settings))(*settings)
        call("generator_open", os.fsencode(model), listed, len(listed), ALL_RANKS, ctypes.byref(self._handle))
        self._handle.adopt("generator_close")

    @overload
    def generate(self, prompts: str, /, *, stream: Stream | None = None, **sampling: float) -> str: ...

    @overload
    def generate(
        self, prompts: list[str], /, *, stream: Stream | None = None, **sampling: float
    ) -> list[str]: ...

    def generate(
        self, prompts: str | list[str], /, *, stream: Stream | None = None, **sampling: float
    ) -> str | list[str]:
        """What follows. `sampling` has max_tokens, temperature, top_k, top_p, repetition_penalty or seed."""
        if isinstance(prompts, str):
            return self._write("prompts", [prompts], stream, sampling)[0]
        return self._write("prompts", prompts, stream, sampling)

    def answer(
        self, messages: Sequence[Mapping[str, str]], /, *, stream: Stream | None = None, **sampling: float
    ) -> str:
        """The assistant's next message in a chat."""
        return self._write("chats", [messages], stream, sampling)[0]

    def _write(
        self, key: str, prompts: Sequence[object], stream: Stream | None, sampling: Mapping[str, float]
    ) -> list[str]:
        texts = [""] * len(prompts)
        reasons_to_stop: list[BaseException] = []

        def receive(_: object, prompt: int, address: int, size: int) -> bool:
            piece = ctypes.string_at(address, size).decode(errors="replace")
            texts[prompt] += piece
            try:
                if stream and not reasons_to_stop:
                    stream(prompt, piece)
            except BaseException as error:
                reasons_to_stop.append(error)
            return bool(reasons_to_stop)

        try:
            call("generate", self._handle, to_json({key: prompts, **sampling}), TextCallback(receive), None)
        except KeyboardInterrupt as interruption:
            reasons_to_stop.append(interruption)
        if reasons_to_stop:
            raise reasons_to_stop[0]
        return texts
