"""The error for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

# As in pyproject.toml. Messages name these rather than uniperceiver[app], which only a clone or a wheel could supply.
EXTRAS = {
    "demo": ["scikit-learn"],
    "coco": ["pycocoevalcap"],
    "onnx": ["onnx", "onnxruntime>=1.32", "onnxscript>=0.7"],
    "parquet": ["pyarrow>=27"],
    "xlsx": ["openpyxl>=3.1"],
    "pdf": ["pypdfium2>=5"],
    "app": ["starlette>=1.11", "uvicorn>=0.58"],
    "gguf": ["gguf>=0.19"],
    "serve": ["fastapi>=0.169", "prometheus-client", "uvicorn>=0.58"],
}


class InputError(ValueError):
    """A mistake in a file, key or argument. The command line prints the message alone, with no traceback."""


class UnreadableInputs(InputError):
    """Some inputs of a prediction could not be read. `results` has, for each input, its result or its own error."""

    def __init__(self, results: list[Any]) -> None:
        errors = [str(result) for result in results if isinstance(result, InputError)]
        super().__init__(errors[0] + (f" ({len(errors) - 1} more could not be read.)" if errors[1:] else ""))
        self.results = results


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them when none is near."""
    by_folded = {option.casefold(): option for option in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if near:
        return f"Did you mean {by_folded[near[0]]}?"
    options = sorted(by_folded.values())
    return f"Choose from: {', '.join(options[:20])}{', ...' if len(options) > 20 else ''}."


def reason_of(error: Exception) -> str:
    """The first line of another library's message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        packages = " ".join(f'"{each}"' for each in EXTRAS[extra])
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}, from the `{extra}` extra. Run: pip install {packages}"
        ) from error
