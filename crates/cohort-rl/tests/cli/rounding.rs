//! What an update teaches is in the weights that sample and that are saved.
