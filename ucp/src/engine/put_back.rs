//! Messages whose receive was dropped, which wait for another.
