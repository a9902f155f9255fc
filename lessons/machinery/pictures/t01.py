from matplotlib.figure import Figure

from lessons import draw


def threads(elements: int, block: int) -> Figure:
    blocks = -(-elements // block)
    count, left = blocks * block, 3.4
    figure, axes = draw.canvas(left + count + 1, 5.6, inches=0.48)
    fills = [draw.TINTS[i // block % 3] for i in range(count)]
    draw.cells(axes, left, 0.3, range(blocks), fills[::block], wide=block)
    draw.cells(axes, left, 1.3, [i % block for i in range(count)], fills)
    draw.cells(axes, left, 3.6, range(elements), fills[:elements])
    for y, label in [(0.8, "blockIdx.x"), (1.8, "threadIdx.x"), (4.1, "element i")]:
        draw.text(axes, left - 0.3, y, label, ha="right")
    for i in range(count):
        color = draw.INK if i < elements else draw.COLORS[3]
        draw.arrow(axes, (left + i + 0.5, 2.35), (left + i + 0.5, 3.55), color)
    if count > elements:
        middle = left + (elements + count) / 2
        draw.text(axes, middle, 4.2, "past\nthe end", color=draw.COLORS[3])
    draw.text(axes, left + count / 2, 5.15, f"{blocks} blocks of {block} threads")
    return figure


def sectors() -> Figure:
    figure, axes = draw.canvas(35.5, 8.6, inches=0.26)
    ways = [(1.4, 1, "Thread t reads element t: one sector is fetched, and all of it is used")]
    ways += [(5.6, 4, "Thread t reads element 4t: four sectors are fetched, and a quarter is used")]
    for y, gap, title in ways:
        draw.text(axes, 0.5, y - 0.8, title, ha="left")
        for sector in range(4):
            places = range(8 * sector, 8 * sector + 8)
            readers = [i // gap if i % gap == 0 and i // gap < 8 else "" for i in places]
            idle = draw.RED if any(reader != "" for reader in readers) else "white"
            fills = [idle if reader == "" else draw.GREEN for reader in readers]
            draw.cells(axes, 0.5 + 8.8 * sector, y, readers, fills)
            draw.text(axes, 4.5 + 8.8 * sector, y + 1.6, f"sector {sector}", color=draw.GREY)
    draw.text(axes, 35, 8.1, "red: fetched for nothing", ha="right", color=draw.COLORS[3])
    return figure
