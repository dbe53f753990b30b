"""Messages and progress bars, at scanpy's verbosity."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import FrameType

from tqdm import tqdm

logger = logging.getLogger("cellferry")
# What the work in hand is about, for warnings from layers that do not know.
subject = ContextVar("subject", default="")
# On a worker, messages wait here to be said where the user is.
deferred: ContextVar[list[Callable[[], None]] | None] = ContextVar("deferred", default=None)
_PACKAGE = str(Path(__file__).parent)


def info(message: str) -> None:
    """Say what was chosen or written."""
    if (messages := deferred.get()) is not None:
        return messages.append(partial(info, message))
    logger.info(message)
    # Until scanpy is imported its verbosity is the default, which hides this; importing it would take a second.
    if scanpy := sys.modules.get("scanpy"):
        scanpy.logging.info(message)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the user's line."""
    if (messages := deferred.get()) is not None:
        return messages.append(partial(warn, subject.get() + message, category))
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(subject.get() + message, category, stacklevel=level)


def progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show a bar once the loop has run for two seconds, unless scanpy shows only errors."""
    scanpy = sys.modules.get("scanpy")
    silent = scanpy is not None and scanpy.settings.verbosity == 0
    return tqdm(items, desc=description, total=total, delay=2, leave=False, disable=silent)
