"""The `cellferry` command: read files, call `tl`, write files."""

import atexit
import gc
import logging
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from ._commands import parser
from ._files import check_output, read, write

_logger = logging.getLogger("cellferry")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = vars(parser().parse_args(arguments))
    handler, level = logging.StreamHandler(), _logger.level
    _logger.addHandler(handler)
    _logger.setLevel(logging.WARNING if options.pop("quiet", False) else logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _logger.warning("warning: %s", message)
            _run(options, owns_process=arguments is None)
    except (ImportError, KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        print("cellferry: error:", *(str(message) or type(error).__name__).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)
    return 0


def _run(options: dict[str, Any], *, owns_process: bool) -> None:
    """A command makes its call from the options, so that a wrong one is refused before any file is read."""
    prepare, lazily, scheduler = options.pop("prepare"), options.pop("lazy", False), options.pop("scheduler", None)
    inputs = [options.pop(name) for name in ("input", "tissue") if name in options]
    outputs = [options.pop(name, None) for name in ("output", "tissue_output", "imputed_output")]
    given = [output for output in outputs if output is not None]
    for output in given:
        check_output(output)
    if len({output.resolve() for output in given}) < len(given):
        raise ValueError("Two outputs have the same path.")
    if owns_process:
        _import_for_good()
    call = prepare(options, outputs)
    # Writing follows the client's end, since HDF5 cannot be written from several processes.
    with _connected(scheduler):
        results = call(*(read(source, lazily=lazily) for source in inputs))
    write({output: result for output, result in zip(outputs, results, strict=False) if output is not None})
    _logger.info("wrote %s", ", ".join(map(str, given)))


def _import_for_good() -> None:
    """What is imported lives to the end. Searching it for garbage, again and again, took a third of a short run."""
    gc.disable()
    import_module("cellferry.tl")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def _connected(scheduler: str | None) -> AbstractContextManager[Any]:
    if scheduler is None:
        return nullcontext()
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError('--scheduler needs Dask: pip install "cellferry[dask]".') from error
    return Client(scheduler)
