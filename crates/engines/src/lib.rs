//! How to recognise each engine, and its facts, signals and quirks.
