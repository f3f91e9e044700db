"""A column of times, as values that sort in their order."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from common.program import InputError
from recommending.tables import as_text, refuse, refuse_rounded

_TIME_OF_DAY = r"\d{1,6}|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?"
_ENDS_BY_DIGITS = {6: "%y", 8: "%Y", 12: "%Y%H%M", 14: "%Y%H%M%S"}
_ADVICE = "Say how times are written, as in --time_format='%d/%m/%Y %H:%M' or =numbers."


def read(path: str, values: pd.Series, given_format: str | None) -> pd.Series:
    """Numbers or dates. If two readings fit and give different orders, it takes neither."""
    if pd.api.types.is_datetime64_any_dtype(values):
        return values
    text = as_text(values)
    patterns = [given_format] if given_format else _possible_formats(text.iloc[0])
    readings = [_parse(text, x) for x in patterns if _parse(text.iloc[:1], x).notna().all()]
    best = max(readings or [_parse(text, patterns[0])], key=pd.Series.count)
    refuse_rounded(path, text.drop_duplicates())
    refuse(path, text, best.isna(), "cannot read {!r} as a time. " + _ADVICE)
    # Numbers always fit, so against them even dates with a few faults count.
    least = 0.6 if patterns[0] == "numbers" else 1
    for other in (x for x in readings if x is not best and x.notna().mean() >= least):
        differs = other.notna() & (other.rank() != best.where(other.notna()).rank())
        refuse(path, text, differs, "{!r} has two readings. " + _ADVICE)
    return best


def are_times_of_day(values: pd.Series) -> bool:
    """Such as 14:18, 2:18:10 PM or 141810."""
    return bool(as_text(values).str.fullmatch(_TIME_OF_DAY).mean() > 0.5)


def join(path: str, dates: pd.Series, of_day: pd.Series, given_format: str | None) -> pd.Series:
    """Numbers in the order of the dates, and within a date in that of the times of day."""
    text = as_text(of_day)
    clock = (
        _parse("2000-01-01 " + text, "mixed") if ":" in text.iloc[0] else _parse(text, "numbers")
    )
    refuse(path, text, clock.isna(), "cannot read {!r} as a time of day.")
    return clock.groupby([read(path, dates, given_format), clock]).ngroup()


def _possible_formats(first: str) -> list[str]:
    if re.fullmatch(r"-?\d+(\.\d+)?", first):
        end = _ENDS_BY_DIGITS.get(len(first) + len(first) % 2)
        return ["numbers", *([f"%d%m{end}", f"%m%d{end}"] if end else [])]
    # pandas recognises a twelve-hour clock only by an AM in capitals, whose hour is not 12.
    first = re.sub(r"(?i)\d\d?((:\d\d){1,2} ?)[ap]m\b", r"11\1AM", first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the day can only come first, or only second.
        guesses = [guess_datetime_format(first, dayfirst) for dayfirst in (False, True)]
    # Nobody writes the day between the year and the month.
    return [*filter(None, guesses[:1] if first[:4].isdecimal() else guesses), "ISO8601"]


def _parse(text: pd.Series, pattern: str) -> pd.Series:
    if pattern == "numbers":
        return pd.to_numeric(text, errors="coerce")
    if pattern.startswith(("%d%m", "%m%d")):  # A spreadsheet drops the first zero.
        text = text.mask(text.str.fullmatch(r"\d(\d\d)+"), "0" + text)
    try:
        dates = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"Cannot use --time_format={pattern}: {error}") from None
    return dates.where(dates.dt.year.between(1900, 2200))
