"""Draw docs/speed.svg from the first table of docs/performance.md, so that the two agree."""

import argparse
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LEFT, SCALE, ROW, TOP = 330, 150, 26, 34  # in pixels; SCALE is the length of 1x


def ratios(page: str) -> list[tuple[str, float, float]]:
    """Each row's label, ratio and target."""
    table = page[page.index("\n|") :].partition("\n\n")[0]
    rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[3:])
    return [
        (f"{name} beside {peer}".replace("`", ""), float(ratio[:-1]), float(target[:-1]))
        for name, peer, _, _, ratio, target, *_ in rows
    ]


def draw(rows: list[tuple[str, float, float]]) -> str:
    width = round(LEFT + SCALE * max(max(row[1:]) for row in rows)) + 60
    height, even = TOP + ROW * len(rows) + 8, LEFT + SCALE
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{even}" y="20" text-anchor="middle">the peer</text>',
        f'<text x="{width - 8}" y="20" text-anchor="end">| marks the target</text>',
    ]
    for index, (label, ratio, target) in enumerate(rows):
        y, end, mark = TOP + ROW * index, LEFT + SCALE * ratio, LEFT + SCALE * target
        colour = "#2b6cb0" if ratio >= target else "#dd8a3c"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="19" fill="{colour}"/>',
            f'<rect x="{mark:.0f}" y="{y - 2}" width="2" height="23"/>',
            f'<text x="{max(end, mark) + 8:.0f}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    parts.append(f'<path d="M{even} {TOP - 8}V{height}" stroke="#888" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    (DOCS / "speed.svg").write_text(draw(ratios((DOCS / "performance.md").read_text())))
