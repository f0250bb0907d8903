//! A user's code in child processes, and the machine's limits on them.
