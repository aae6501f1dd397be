"""Ranges as users write them: a number, or MIN:MAX."""


def parse_range(text: str | int, lowest: int = 1) -> tuple[int, int]:
    least, _, most = str(text).partition(":")
    most = most or least
    if not (least.isdecimal() and most.isdecimal() and lowest <= int(least) <= int(most)):
        raise ValueError(f"give a number, or MIN:MAX with the smaller first, from {lowest} up")
    return int(least), int(most)
