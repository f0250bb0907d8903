//! The model reads the prompt that the user meant.
