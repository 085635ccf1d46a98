//! Which job holds what share of each card.
