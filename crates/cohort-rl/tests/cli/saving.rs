//! However a run ends, its work is kept.
