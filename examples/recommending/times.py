"""A column of times, as values that sort in their order."""

import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from recommending.tables import as_text, place_of
from text_data.errors import InputError

# How a spreadsheet shows a long number, such as 1.7E+09, having dropped most of its digits.
_ROUNDED = r"\d([.,]\d{1,5})?E\+\d+"
_TIME_OF_DAY = r"\d{1,6}|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?"
_ADVICE = "Say how the dates are written, as in --time_format='%d/%m/%Y %H:%M'."


def read_times(path: str, values: pd.Series, given_format: str | None) -> pd.Series:
    """Numbers or dates. Dates that could be read in two orders are refused."""
    if pd.api.types.is_numeric_dtype(values) or pd.api.types.is_datetime64_any_dtype(values):
        return values
    text = as_text(values)
    if given_format is not None:
        return _require_all(path, text, _as_dates(text, given_format))
    if (rounded := text.str.fullmatch(_ROUNDED)).any():
        place, value = place_of(path, text, rounded)
        raise InputError(f"{place}: the time {value} is rounded. Save it with all its digits.")
    if pd.to_numeric(text.iloc[:1], errors="coerce").notna().all():
        return _require_all(path, text, pd.to_numeric(text, errors="coerce"))

    readings = [_as_dates(text, pattern) for pattern in _possible_formats(text.iloc[0])]
    whole = [dates for dates in readings if dates.notna().all()]
    if len(whole) > 1 and (differs := whole[0].rank() != whole[1].rank()).any():
        place, value = place_of(path, text, differs)
        raise InputError(f"{place}: {value!r} may start with the day or the month. {_ADVICE}")
    return _require_all(path, text, max(readings, key=pd.Series.count))


def are_times_of_day(values: pd.Series) -> bool:
    """Such as 14:18, 2:18:10 PM or 141810."""
    return bool(as_text(values).str.fullmatch(_TIME_OF_DAY).mean() > 0.5)


def join(path: str, dates: pd.Series, of_day: pd.Series, given_format: str | None) -> pd.Series:
    """Numbers in the order of the dates, and within a date in that of the times of day."""
    text = as_text(of_day)
    if text.str.contains(":").any():
        clock = _require_all(path, text, _as_dates("2000-01-01 " + text, "mixed"))
    else:
        clock = read_times(path, of_day, None)
    return clock.groupby([read_times(path, dates, given_format), clock]).ngroup()


def _possible_formats(first: str) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the day can only come first, or only second.
        guesses = [guess_datetime_format(first, dayfirst) for dayfirst in (False, True)]
    formats = [guess for guess in dict.fromkeys(guesses) if guess is not None]
    if first[:4].isdecimal():  # Nobody writes the day between the year and the month.
        return ["ISO8601", *formats[:1]]
    return formats or ["ISO8601"]


def _as_dates(text: pd.Series, pattern: str) -> pd.Series:
    try:
        return pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
    except ValueError as error:
        raise InputError(f"Cannot use --time_format={pattern}: {error}") from None


def _require_all(path: str, text: pd.Series, times: pd.Series) -> pd.Series:
    if times.isna().any():
        place, value = place_of(path, text, times.isna())
        raise InputError(f"{place}: cannot read {value!r} as a time. {_ADVICE}")
    return times
