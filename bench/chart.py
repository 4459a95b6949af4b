"""Draws the headline rows as an SVG picture, for the README."""

from html import escape

from bench.results import Json, number

# Each row's title, its peer, and the unit of its figures.
HEADLINES = {
    "precopy": ("Precopy", "QEMU 10", "ms"),
    "precopy-tcp": ("Precopy over TCP", "QEMU 10", "ms"),
    "encrypted": ("Encrypted precopy", "QEMU 10", "ms"),
    "postcopy": ("Postcopy, busy workload", "QEMU 10", "ms"),
    "pause-auto": ("Pause of auto, busy", "QEMU 10 precopy", "ms"),
    "stock-qemu": ("Stock QEMU on the device", "on a socket", "ms"),
    "soft-roce-latency-send": ("SEND latency, emulated", "Soft-RoCE", "µs"),
}
WIDTH, LEFT, LONGEST_BAR, ROW_HEIGHT, TOP = 720, 190, 360, 46, 44
OURS, THEIRS = "#6f42c1", "#b6bcc4"
NOTE = ' fill="#57606a"'


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def draw(results: dict[str, Json], machine: Json, size_mib: int) -> str:
    names = [name for name in HEADLINES if name in results]
    height = TOP + ROW_HEIGHT * len(names) + 30
    parts = [f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
             text(12, 24, "Time on the software device: shorter is better. Medians on {cores} "
                          "cores ({cpu}).".format(**machine), NOTE),
             text(12, height - 14, f"{size_mib} MiB moves. Where the peer is QEMU 10, Verbena "
                                   "moves a process and QEMU an emulated machine.", NOTE)]
    for index, name in enumerate(names):
        title, peer, unit = HEADLINES[name]
        result, y = results[name], TOP + ROW_HEIGHT * index
        values = result["ours"]["typical"], result["peer"]["typical"]
        parts.append(text(12, y + 21, title, ' font-weight="600"'))
        for value, who, colour, top in zip(values, ["Verbena", peer], [OURS, THEIRS], [y, y + 18]):
            length = max(2, LONGEST_BAR * value / max(values))
            parts.append(f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="15" '
                         f'fill="{colour}"/>')
            parts.append(text(LEFT + length + 6, top + 12, f"{number(value)} {unit}, {who}"))
    opening = (f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
               'font-family="sans-serif" font-size="12" fill="#1f2328">')
    return "\n".join([opening, *parts, "</svg>\n"])
