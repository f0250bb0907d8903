//! A reply is read once, into thinking, answer and tool calls.
