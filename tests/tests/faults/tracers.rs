//! Who may trace a process, under Yama.
