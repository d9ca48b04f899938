//! The OpenAI wire: request views, byte splices, stream scanning and errors.
