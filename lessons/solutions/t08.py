def share(count, rank, size):
    # One rank's stop is the next one's start, so nothing is missed or taken twice.
    return slice(count * rank // size, count * (rank + 1) // size)


def ring(pieces, rank, exchange):
    size = len(pieces)
    for turn in range(2 * (size - 1)):
        arrived = exchange(pieces[(rank - turn) % size])
        piece = pieces[(rank - turn - 1) % size]
        if turn < size - 1:
            piece += arrived
        else:
            piece[:] = arrived
