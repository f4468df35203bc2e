"""What a rehearsal learns about the cards' memory.

A `ledger` follows each card's allocations, and `origins` says where each comes from. `repetitions`
notices what piles up in a loop; `holders`, `keepers` and `piles` find what keeps it.
"""
