//! Data as people write it, and rows that cannot be used.
