"""The storage benchmark's plot: lost time as the run goes on, and each save until it is durable."""

import math
from typing import Any

COLOURS = ["#0072b2", "#d55e00", "#009e73"]
PANEL, LEFT, WIDTH, TOP, HEIGHT = 430, 60, 345, 36, 220
# Lost seconds have a logarithmic axis, between these powers of ten.
LOWEST, HIGHEST = -1, 3


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float) -> str:
    # Most losses are too small to move the line.
    rounded = [(round(2 * x) / 2, round(2 * y) / 2) for x, y in points]
    path = " ".join(f"{x:g},{y:g}" for x, y in dict.fromkeys(rounded))
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def panel(left: float, label: str, results: dict[str, Any]) -> list[str]:
    seconds, bottom = min(result["seconds"] for result in results.values()), TOP + HEIGHT

    def x(at: float) -> float:
        return left + WIDTH * min(at / seconds, 1)

    def y(lost: float) -> float:
        power = math.log10(max(lost, 10**LOWEST))
        return bottom - HEIGHT * (power - LOWEST) / (HIGHEST - LOWEST)

    parts = [text(left + WIDTH / 2, 20, f"Seconds lost so far, {label}")]
    for lost in (10**power for power in range(LOWEST, HIGHEST + 1)):
        parts.append(line([(left, y(lost)), (left + WIDTH, y(lost))], "#ddd", 1))
        parts.append(text(left - 6, y(lost) + 4, f"{lost:g}", "end"))
    for at in (seconds * n / 5 for n in range(6)):
        parts.append(text(x(at), bottom + 52, f"{at:.0f} s"))
    parts.append(text(left - 6, bottom + 24, "saves", "end"))
    for n, ((name, result), colour) in enumerate(zip(results.items(), COLOURS, strict=False)):
        points, lost = [], 0.0
        for _, at, length in result["losses"]:
            points += [(x(at), y(lost)), (x(at + length), y(lost := lost + length))]
        parts.append(line(points, colour, 2))
        level = bottom + 12 + 9 * n
        for at, end in result["saves"]:
            # Under a backlog the bars overlap, so a gap marks each start.
            parts.append(line([(x(at) - 2, level), (x(at), level)], "white", 5))
            parts.append(line([(x(at), level), (x(end or seconds), level)], colour, 5))
        share = f"{100 * result['in_steps'] / result['seconds']:.2f}% of the time in steps"
        parts.append(text(left, bottom + 76 + 17 * n, f"{name}: {share}", "start", colour))
    return parts


def plot(rounds: dict[str, dict[str, Any]]) -> str:
    """An SVG with a panel for each round."""
    size = f'width="{PANEL * len(rounds)}" height="{TOP + HEIGHT + 125}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
    ]
    for n, (label, results) in enumerate(rounds.items()):
        parts += panel(LEFT + n * PANEL, label, results)
    return "\n".join([*parts, "</svg>\n"])
