"""For each exercise NAME of lesson tNN, `tNN.check_NAME(answer)` raises `Wrong` or returns."""
