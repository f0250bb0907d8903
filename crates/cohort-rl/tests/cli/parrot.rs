//! A model that says fixed replies, so that a test can put any reply through the whole binary.
