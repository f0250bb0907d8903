//! A run that cannot be learning says so.
