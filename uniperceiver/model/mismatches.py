"""How given weights differ from those that a model needs."""

from collections.abc import Mapping

from torch import Tensor


def mismatches(expected: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that is missing, unknown or of another shape, what is wrong."""
    problems = {name: "is not part of the model" for name in given if name not in expected}
    for name, wanted in expected.items():
        if name not in given:
            problems[name] = "is missing"
        elif given[name].shape != wanted.shape:
            problems[name] = f"has shape {list(given[name].shape)}, but the model needs {list(wanted.shape)}"
    return problems


def describe_mismatches(problems: Mapping[str, str]) -> str:
    shown = "; ".join(f"{name} {problem}" for name, problem in list(problems.items())[:3])
    return shown + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")
