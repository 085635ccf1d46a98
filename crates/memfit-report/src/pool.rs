//! What the pool held, and what was live at exit.
