"""The declarations of job/c.h, and the way in which its functions are called."""

import ctypes
import functools
import json
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

ENGINE = Path(__file__).parent / "engine"
ALL_RANKS, THIS_PROCESS = 0, 1


class Error(RuntimeError):
    """Something failed while running."""


class InvalidError(Error, ValueError):
    """The caller's model, job, files or arrays are at fault."""


TextCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_size_t)

_STEP = [c_void_p, c_void_p, c_int64, c_void_p]
_FALLIBLE: dict[str, list[Any]] = {
    "rank": [c_void_p, c_void_p],
    "broadcast": [c_void_p],
    "open": [c_char_p, c_void_p, c_int, c_void_p],
    "step": _STEP,
    "evaluate": _STEP,
    "predict": _STEP,
    "rows": [c_void_p, c_int64, c_void_p],
    "weights": [c_void_p, c_int, c_void_p],
    "set_weights": [c_void_p, c_void_p],
    "save": [c_void_p, c_char_p],
    "restore": [c_void_p, c_char_p, c_void_p],
    "save_onnx": [c_void_p, c_char_p],
    "generator_open": [c_char_p, c_void_p, c_size_t, c_int, c_void_p],
    "generate": [c_void_p, c_char_p, TextCallback, c_void_p],
}
_OF_ONE_POINTER: dict[str, Any] = {
    "error_message": c_char_p,
    "error_is_invalid": c_int,
    **dict.fromkeys(["error_free", "tensors_free", "close", "generator_close"]),
}


@functools.cache
def functions() -> dict[str, Callable[..., Any]]:
    """They release the GIL."""
    os.register_at_fork(after_in_child=_disown)
    library = ctypes.CDLL(str(ENGINE / "lib/libsluice.so"))
    types = {name: (c_void_p, *arguments) for name, arguments in _FALLIBLE.items()}
    types |= {name: (result, c_void_p) for name, result in _OF_ONE_POINTER.items()}
    return {name: ctypes.CFUNCTYPE(*each)((f"sluice_{name}", library)) for name, each in types.items()}


def _disown() -> None:
    """A forked process has none of the engine's threads."""

    def refuse(*_: object) -> None:
        raise InvalidError("Sluice was in use before this process was forked; start it by spawning")

    functions().update(dict.fromkeys(_FALLIBLE, refuse))
    functions().update(dict.fromkeys(["close", "generator_close"], lambda _: None))


def call_here(name: str, *arguments: object) -> None:
    """Ctrl-C waits until this returns."""
    engine = functions()
    if error := engine[name](*arguments):
        kind = InvalidError if engine["error_is_invalid"](error) else Error
        message = engine["error_message"](error).decode(errors="replace")
        engine["error_free"](error)
        raise kind(message)


def call(name: str, *arguments: object) -> None:
    """After Ctrl-C the call goes on in its own thread, which keeps the arguments alive."""
    errors: list[Exception] = []

    def work() -> None:
        try:
            call_here(name, *arguments)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work, name=f"sluice_{name}", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # A signal may reach another thread, and leave this one asleep.
    if errors:
        raise errors.pop()


class Handle(c_void_p):
    """Closes what it points to once nothing refers to it, a call in progress included."""

    def adopt(self, close: str) -> None:
        # At exit a call may still be running, and the system frees all anyway.
        weakref.finalize(self, lambda address: functions()[close](address), self.value).atexit = False  # type: ignore[misc]


def to_json(value: object) -> bytes:
    def plain(other: object) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise InvalidError(f"a setting is {other!r}, but must be a number, text, path, list or dict")

    return json.dumps(value, default=plain, ensure_ascii=False).encode()


def _place() -> tuple[int, int]:
    own, count = c_int(), c_int()
    call("rank", ctypes.byref(own), ctypes.byref(count))
    return own.value, count.value


def rank() -> int:
    """This process's, under torchrun or another launcher. The first call waits for all ranks."""
    return _place()[0]


def ranks() -> int:
    return _place()[1]
