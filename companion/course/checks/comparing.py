"""Comparing an answer with the expected one, and guessing why they differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_FACTORS = {2.0: "twice", 0.5: "half", 4.0: "four times", 0.25: "a quarter of", -1.0: "minus"}
_SHOWN = 6
# A tolerance that is loose enough to pass an answer is too loose to name its fault. These are relative.
_RELATIONS_HOLD_TO = 1e-4
_MISTAKES_HOLD_TO = 0.1


def compare(
    what: str,
    got: Any,
    expected: Any,
    *,
    rtol: float = 1e-5,
    atol: Any = 1e-9,
    mistakes: Mapping[str, Any] | None = None,
) -> None:
    """Raise an `AssertionError` that says how `got` differs from `expected`, unless they agree.

    They agree if they have one shape and |got − expected| ≤ atol + rtol |expected| at every entry. The message
    points out a wrong shape. It names a constant factor or offset, a square, a transpose or a reversal only if that
    holds to four digits, whatever the tolerance.

    Args:
        what: The name of the value, singular or plural. The message quotes it.
        got: The student's value.
        expected: The right value.
        rtol: The relative tolerance.
        atol: The absolute tolerance, a number or one for each entry.
        mistakes: Hints, each with the value that the mistake behind it gives. A hint is shown if `got` agrees with
            its value and with no other, is within a tenth of it, and is much nearer to it than to `expected`.

    >>> compare("variance", 3.0, 1.5)
    Traceback (most recent call last):
    AssertionError: Your result for "variance" is twice the expected one: got 3, expected 1.5.
    """
    right = np.asarray(expected, dtype=float)
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not np.all(np.isfinite(tolerance) & (np.asarray(tolerance) >= 0)):
            raise ValueError(f"{name} must be finite and not negative, got {tolerance!r}.")
    subject = f'Your result for "{what}"'
    value = _numbers(subject, got)
    if value.shape != right.shape:
        raise AssertionError(f"{subject} is {_shape(value)}, and should be {_shape(right)}.")
    with np.errstate(all="ignore"):
        agrees = np.isclose(value, right, rtol=rtol, atol=atol)
        if agrees.all():
            return
        details = f"got {_show(value)}, expected {_show(right)}"
        if right.size > _SHOWN:
            first = tuple(np.argwhere(~agrees)[0].tolist())
            details = f"at index {list(first)} got {_show(value[first])}, expected {_show(right[first])}"
        known = {hint: np.asarray(wrong, dtype=float) for hint, wrong in (mistakes or {}).items()}
        fitting = [hint for hint, wrong in known.items() if np.allclose(value, wrong, rtol=rtol, atol=atol)]
        hints = [hint for hint in fitting if len(fitting) == 1 and _is_mistake(value, right, known[hint])]
        raise AssertionError(" ".join([f"{subject} {_relation(value, right)}: {details}.", *hints]))


def _numbers(subject: str, got: Any) -> np.ndarray:
    if got is None:
        raise AssertionError(f"{subject} is None, where a value is expected. Is a `return` missing?")
    try:
        # A general eigenvalue routine gives real numbers a complex type.
        value = np.real_if_close(got)
        if value.dtype.kind in "biuf":
            return value.astype(float)
        if value.dtype.kind == "O":
            return np.reshape([float(entry) for entry in value.flat], value.shape)
    except (TypeError, ValueError, OverflowError):
        pass
    raise AssertionError(f"{subject} should be a real number or an array of them, but is {repr(got)[:80]}.")


def _is_mistake(value: np.ndarray, right: np.ndarray, wrong: np.ndarray) -> bool:
    gap, miss = _largest(wrong - right), _largest(value - wrong)
    return bool(np.all(value == wrong)) or miss <= min(gap / 4, _MISTAKES_HOLD_TO * (_largest(wrong) or gap))


def _relation(value: np.ndarray, right: np.ndarray) -> str:
    if np.any(~np.isfinite(value) & np.isfinite(right)):
        return "holds NaN or infinity, perhaps from an overflow, a division by zero or the root of a negative number"
    guesses = {f"is {words} the expected one": factor * right for factor, words in _FACTORS.items()}
    guesses |= {
        "is the square of the expected one": right**2,
        "is the square root of the expected one": np.sqrt(right),
        "is the reciprocal of the expected one": 1 / right,
    }
    if right.ndim == 2 and right.shape[0] == right.shape[1]:
        guesses["is the transpose of the expected one"] = right.T
    if right.ndim:
        guesses["is in reverse order" if right.ndim == 1 else "has each row in reverse order"] = right[..., ::-1]
    # Any two single numbers differ by some factor and some offset, so that would be no clue.
    if np.count_nonzero(right) > 1 and np.ptp(right) > 0 and np.ptp(value) > 0:
        factor, offset = np.sum(value * right) / np.sum(right**2), np.mean(value - right)
        guesses[f"is {factor:.6g} times the expected one"] = factor * right
        if np.ptp(value - right) <= _RELATIONS_HOLD_TO * min(abs(offset), np.ptp(right)):
            guesses[f"is off by {offset:.4g} everywhere"] = right + offset
    return next((words for words, guess in guesses.items() if _is_relation(value, right, guess)), "is off")


def _is_relation(value: np.ndarray, right: np.ndarray, guess: Any) -> bool:
    """The guess fits each entry, and explains nearly all of the difference."""
    size = np.where(guess == 0, _largest(guess) / 100, np.abs(guess))
    fits = np.all(np.abs(value - guess) <= _RELATIONS_HOLD_TO * size)
    return bool(fits) and _largest(value - guess) <= _largest(value - right) / 100


def _largest(array: Any) -> float:
    return float(np.max(np.abs(array)))


def _shape(array: np.ndarray) -> str:
    return f"an array of shape {array.shape}" if array.ndim else "a single number"


def _show(array: Any) -> str:
    return " ".join(np.array2string(np.asarray(array), separator=", ", formatter={"all": "{:.7g}".format}).split())
