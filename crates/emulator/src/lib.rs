//! Emulated engines: a step model, and an HTTP face for each engine.
