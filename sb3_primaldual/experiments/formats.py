"""Numbers and tables as people read and edit them. Users' text is kept from being read as markup or as a formula."""

import math
import re
from pathlib import Path

import pandas as pd


def number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def intervals(table: pd.DataFrame, column: str) -> list[str]:
    """``value [low, high]`` for each row, from ``column`` and its ``_low`` and ``_high``."""
    return [
        number(value) if math.isnan(low) else f"{number(value)} [{number(low)}, {number(high)}]"
        for value, low, high in zip(table[column], table[f"{column}_low"], table[f"{column}_high"], strict=True)
    ]


def ranges(seeds: list[int]) -> str:
    """``0-2, 7`` for 0, 1, 2, 7."""
    present = set(seeds)
    starts = sorted(seed for seed in present if seed - 1 not in present)
    ends = sorted(seed for seed in present if seed + 1 not in present)
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def markdown_text(text: object) -> str:
    """Escape what could be markup inside a line. Brackets make a link only before a parenthesis, so intervals stay bare."""
    return re.sub(r"[\\`*|<>&$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def markdown_table(table: pd.DataFrame) -> str:
    header, *rows = [[markdown_text(cell) for cell in row] for row in [table.columns, *table.itertuples(index=False)]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def trial_table(returns: pd.DataFrame) -> pd.DataFrame:
    """The numbers of a ``returns.csv`` that may have been through a spreadsheet, by label and by episode."""
    table = returns.dropna(how="all").dropna(how="all", axis="columns").rename(columns=lambda name: str(name).strip().lower())
    if not {"label", "seed"} <= set(table.columns):
        raise ValueError(f"The returns need the columns label, seed, 1, 2 and so on, not {list(returns.columns[:4])}.")
    no_trial = table[["label", "seed"]].isna().any(axis="columns")
    if no_trial.any():
        raise ValueError(f"The row of {table['label'][no_trial].iloc[0]!r} needs a label and a seed, as a trial has.")
    trials = table.drop(columns="seed").set_index("label").astype(float)
    return trials.rename(columns=lambda episode: int(float(episode)))


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A text cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(path, index=False, float_format="%.10g")
